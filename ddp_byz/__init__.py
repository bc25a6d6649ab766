"""Training on PyTorch DDP while some workers lie."""

from ddp_byz.attacks import Attack, Corruption, make_attack
from ddp_byz.errors import InputError
from ddp_byz.guard import Guard, register
from ddp_byz.rules import PreAggregator, Rule, Ruling, aggregate, make_rule
from ddp_byz.updates import Updates

__version__ = "0.2.0"
__all__ = [
    "Attack",
    "Corruption",
    "Guard",
    "InputError",
    "PreAggregator",
    "Rule",
    "Ruling",
    "Updates",
    "aggregate",
    "make_attack",
    "make_rule",
    "register",
]
