"""Data that a call names outside a recipe: reading it, reporting on it, and writing rows."""
