"""Numba kernels. Each does the share of the work that its task names, in float32."""
