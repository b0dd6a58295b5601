"""Starting several ranks, and running the command as one of them."""
