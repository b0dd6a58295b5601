"""What it takes to train a network of one's own: modules, optimizers and files."""
