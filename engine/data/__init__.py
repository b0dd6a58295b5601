"""From a data file to packed token arrays."""
