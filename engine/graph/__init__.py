"""Tensors, the tape that links them, and reverse mode. Nothing here computes."""
