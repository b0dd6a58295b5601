"""The data pipeline: reading files, parsing rows, tokenizing, caching and packing."""
