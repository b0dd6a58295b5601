"""A run of `entrenar train`: its folder, what it remembers, and all that it writes there."""
