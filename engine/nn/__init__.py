"""Layers of a language model, LoRA adapters, and the storage of their weights."""
