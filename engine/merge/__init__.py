"""Combining weights into a model that stands alone."""
