"""Writing a merged or a quantized model, for `merge`, `quantize` and a recipe's `export`."""
