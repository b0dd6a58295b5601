"""Running graphs: compiled programs, eager execution and the choice of device."""
