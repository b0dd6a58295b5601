"""Data-parallel training in several processes: the process group, on MPI."""
