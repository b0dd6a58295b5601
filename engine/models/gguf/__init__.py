"""Models in GGUF files: their metadata and tensors, as llama.cpp has them."""
