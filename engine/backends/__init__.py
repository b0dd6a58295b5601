"""The back ends: the NumPy reference, the tuned CPU path, CUDA and WebGPU."""
