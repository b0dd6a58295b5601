"""Layers, adapters and the storage of their weights."""
