"""One configurable decoder, the model families that map onto it, and loading and saving."""
