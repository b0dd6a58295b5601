"""Readers of data files: JSON, JSON Lines, CSV and Parquet, each as a stream of records."""
