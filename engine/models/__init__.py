"""One decoder driven by a configuration, the families that map onto it, and generation."""
