"""The entrenar command: recipes, run folders and terminal output."""
