"""The CUDA back end: CuPy, cuBLAS, cuDNN and our own kernels, replayed as CUDA graphs."""
