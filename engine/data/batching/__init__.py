"""Packing of examples into micro-batches, with prefix sharing and load balancing."""
