"""Storing a model in fewer bits, and measuring what that costs."""
