"""The token cache, which keeps each tokenized source in a memory-mapped file."""
