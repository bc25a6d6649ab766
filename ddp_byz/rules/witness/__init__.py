"""`witness`: the plain mean, less those workers whom the evidence of many steps blames."""

from ddp_byz.rules.witness.rule import Witness

__all__ = ["Witness"]
