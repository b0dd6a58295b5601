"""Tensors, the tape that links them, and reverse-mode autodiff. No code here runs a kernel."""
