"""The formats of frozen weights besides the dense one. `choosing.py` gives each layer its own."""
