"""The entrenar command: flags, the terminal, exit statuses, signals and the launcher."""
