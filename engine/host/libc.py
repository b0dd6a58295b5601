"""The C library's functions that Python does not offer."""

import ctypes

_loaded = ctypes.CDLL(None, use_errno=True)

mmap, munmap, madvise = _loaded.mmap, _loaded.munmap, _loaded.madvise
mmap.restype = ctypes.c_ssize_t
mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

USLEEP = ctypes.cast(_loaded.usleep, ctypes.c_void_p).value  # its address, for kernels to call
