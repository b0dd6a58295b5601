"""Merging an adapter into its base, and several models into one with mergekit's methods."""
