"""The settings of a run: their schema, their flags and their files."""
