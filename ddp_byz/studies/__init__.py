"""Studies: a grid of runs, and its tables and figures."""
