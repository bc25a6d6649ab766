"""What rules and attacks have in common: the step's context, and state that outlives a step."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import torch

from ddp_byz.common import seeds
from ddp_byz.errors import InputError
from ddp_byz.kernels import copy_of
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
    # Whether each row of the state only adds to its own past, which it may then overwrite.
    accumulates: ClassVar[bool] = False

    def generator(self) -> np.random.Generator:
        """Draws that depend on the seed and the step alone, so every rank makes the same."""
        return seeds.generator(self.context.seed, type(self).__name__, self.context.step)

    def open_state(self, updates: Updates) -> None:
        self.state = {}
        for name, value in self.kept.items():
            if isinstance(value, torch.Tensor):
                try:
                    value = updates.adopt(value)
                except InputError as error:
                    part = type(self).__name__
                    raise InputError(f"{part} holds state of another size. {error}") from None
            self.state[name] = value.copy() if isinstance(value, np.ndarray) else value

    def keep_state(self, computed: Mapping[Updates, torch.Tensor] = {}) -> None:
        for name, value in self.state.items():
            if isinstance(value, Updates):
                out = self._room(name, value)
                value = copy_of(computed[value]) if value in computed else value.local(out)
            self.kept[name] = value
        self.state = {}

    def _room(self, name: str, rows: Updates) -> torch.Tensor | None:
        """The memory of a state's past, if it can be reused: a history is as large as the rows."""
        past = self.kept.get(name) if self.accumulates else None
        # A new view, since what was measured of the old tensor no longer holds.
        return past[:] if past is not None and rows.fits(past) else None

    def state_dict(self, gather: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, Any]:
        """Tensors and plain values only. `gather` copies a shard's rows, with all columns."""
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
        rows = {name: value.clone() for name, value in saved["rows"].items()}
        self.kept = rows | arrays | saved["values"]


def build(factory: partial[Any], base: type[P], method: str, context: Context) -> P:
    """An instance of a spec's class, or of `base` with a spec's function as its `method`."""
    if inspect.isclass(factory.func):
        part = factory()
    else:
        part = _class_for(getattr(factory.func, "__name__", method), cast(type, base))()
        setattr(part, method, factory)
    part.context, part.state, part.kept = context, {}, {}
    return part


@lru_cache
def _class_for(name: str, base: type) -> type:
    return type(name, (base,), {})


def check_owner(state: Mapping[str, Any], spec: str) -> None:
    if state.get("spec") != spec:
        raise InputError(f"This state is of {state.get('spec', 'something else')}, not of {spec}.")


def as_rows(result: Any, like: Updates, part: Part) -> Updates:
    """What a rule or an attack returned, which a user's may give as a plain tensor."""
    got: Any = type(result).__name__
    if isinstance(result, Updates):
        if result.d == like.d:
            return result
        got = result
    elif isinstance(result, torch.Tensor):
        if result.ndim in (1, 2) and result.shape[-1] == like.d:
            return like.adopt(result)
        got = tuple(result.shape)
    name = type(part).__name__
    raise InputError(f"{name} must return Updates or a tensor of {like.d} columns, not {got}.")
