"""The self-check: a device's results for a small copy of a run, against the CPU's."""
