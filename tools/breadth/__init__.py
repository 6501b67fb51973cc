"""One benchmark of everything. `python -m tools.breadth --help` tells how to run it."""
