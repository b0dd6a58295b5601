"""Training as one of several processes, and starting them."""
