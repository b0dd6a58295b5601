"""The tuned CPU path: single-threaded BLAS and Numba kernels, shared out by one pool."""
