"""Private. The model families."""
