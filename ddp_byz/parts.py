"""What rules and attacks have in common: the step's context, and state that outlives a step."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import torch

from ddp_byz import seeds
from ddp_byz.errors import InputError
from ddp_byz.updates import Updates

P = TypeVar("P", bound="Part")


@dataclass
class Context:
    """What is known of a step besides its updates. It never says who the attackers are."""

    seed: int = 0
    step: int = 0
    counts: np.ndarray | None = None  # each worker's number of samples
    reference: torch.Tensor | None = None  # the server's own update, on its clean samples
    model: torch.Tensor | None = None  # the weights, where updates are changes to them
    lasting_workers: bool = True  # whether row i is the same worker's at every step


class Part:
    """A rule, a pre-aggregator or an attack.

    `state` may hold `Updates`, arrays and numbers. What a step leaves there is kept for the
    next, saved in checkpoints and sharded with the columns; what a search leaves is dropped.
    """

    context: Context
    state: dict[str, Any]
    kept: dict[str, Any]  # the state between steps, with this process's columns as tensors

    def generator(self) -> np.random.Generator:
        """Draws that depend on the seed and the step alone, so every rank makes the same."""
        return seeds.generator(self.context.seed, type(self).__name__, self.context.step)

    def open_state(self, updates: Updates) -> None:
        self.state = {}
        for name, value in self.kept.items():
            if isinstance(value, torch.Tensor):
                try:
                    value = updates.adopt(value)
                except ValueError as error:
                    part = type(self).__name__
                    raise InputError(f"{part} holds state of another size. {error}") from None
            self.state[name] = value.copy() if isinstance(value, np.ndarray) else value

    def keep_state(self, computed: Mapping[Updates, torch.Tensor] = {}) -> None:
        for name, value in self.state.items():
            if isinstance(value, Updates):
                value = computed[value].clone() if value in computed else value.local()
            self.kept[name] = value
        self.state = {}

    def state_dict(self, gather: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, Any]:
        """Tensors and plain values only. `gather` turns a shard's columns into all of them."""
        saved: dict[str, Any] = {"rows": {}, "arrays": {}, "values": {}}
        for name, value in self.kept.items():
            if isinstance(value, torch.Tensor):
                saved["rows"][name] = gather(value).cpu()
            elif isinstance(value, np.ndarray):
                saved["arrays"][name] = torch.tensor(value)
            else:
                saved["values"][name] = value.item() if isinstance(value, np.generic) else value
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        arrays = {name: value.cpu().numpy() for name, value in saved["arrays"].items()}
        self.kept = saved["rows"] | arrays | saved["values"]


def build(factory: partial[Any], base: type[P], method: str, context: Context) -> P:
    """An instance of a spec's class, or of `base` with a spec's function as its `method`."""
    if inspect.isclass(factory.func):
        part = factory()
    else:
        part = _class_for(factory.func.__name__, base)()
        setattr(part, method, factory)
    part.context, part.state, part.kept = context, {}, {}
    return part


@lru_cache
def _class_for(name: str, base: type[P]) -> type[P]:
    return type(name, (base,), {})


def as_rows(result: Any, like: Updates, part: Part) -> Updates:
    """What a rule or an attack returned, which a user's may give as a plain tensor."""
    if isinstance(result, Updates):
        return result
    if not isinstance(result, torch.Tensor) or result.shape[-1:] != (like.d,):
        got = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        name = type(part).__name__
        raise InputError(f"{name} must return Updates or a tensor of {like.d} columns, not {got}.")
    return like.adopt(result)
