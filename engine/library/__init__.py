"""The autograd library for users' own networks: modules, optimizers, `compile` and files."""
