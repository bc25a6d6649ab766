"""Ranks, the placement of workers on them, the exchanges, and the DDP hook."""
