"""Data set formats: parsing a record's fields into a conversation, a text or a pair."""
