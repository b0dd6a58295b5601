"""The tuned CPU back end: single-threaded BLAS and Numba kernels, run by one thread pool."""
