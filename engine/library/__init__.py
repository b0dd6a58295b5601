"""The autograd library for users' own networks: modules, optimizers, loss scaling and files."""
