"""Tokenization of parsed rows and plain text into token ids and loss masks."""
