"""The self-check, which compares a device with the CPU on a small copy of a run."""
