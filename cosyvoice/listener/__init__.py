"""Private. How intelligible and how fast a model is: the logic of `cosyvoice eval`."""
