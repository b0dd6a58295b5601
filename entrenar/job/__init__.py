"""A recipe resolved against its model and data, and planned for a device."""
