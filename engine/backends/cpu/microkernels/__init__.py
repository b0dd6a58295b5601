"""Kernels that are generated as LLVM IR, since they must keep a tile in vector registers."""
