"""`Updates`, the n x d matrix as rules and attacks see it, and what lies beneath it."""

from ddp_byz.updates.updates import Updates

__all__ = ["Updates"]
