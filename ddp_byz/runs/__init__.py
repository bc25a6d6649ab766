"""A run from start to end: the loop, its folder, its metrics and what it shows."""
