"""Numba kernels. Each computes the work items from `task.start` to `task.stop`, in float32."""
