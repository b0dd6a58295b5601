"""Quantizing a model to GGUF or NF4, and measuring the loss in quality."""
