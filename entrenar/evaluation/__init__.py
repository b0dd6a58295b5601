"""Scoring a model on held-out rows: its answers, its metrics and its errors."""
