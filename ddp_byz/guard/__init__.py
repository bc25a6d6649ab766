"""`register`: a robust rule in place of the mean, on anyone's DDP model."""

from ddp_byz.guard.guard import Guard, register

__all__ = ["Guard", "register"]
