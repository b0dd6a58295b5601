"""A sweep: a run for each combination of some settings, and the choice of the best."""
