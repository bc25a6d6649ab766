"""What rules and attacks have in common: the step's context, and state that outlives a step."""

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from ddp_byz.common import seeds, specs
from ddp_byz.errors import InputError
from ddp_byz.kernels import copy_of
from ddp_byz.rules.context import Context
from ddp_byz.updates import Updates
from ddp_byz.updates.layout import Layout

P = TypeVar("P", bound="Part")
REMAINDER = " remainder"  # the end of the name of what rounding to 16 bits took from a state


class KeptRows(NamedTuple):
    """Rows of a state between steps: this process's columns of a layout or, with none, all."""

    values: torch.Tensor
    layout: Layout | None = None


class Part:
    """A rule, a pre-aggregator or an attack.

    `state` may hold `Updates`, arrays and numbers. What a step leaves there is kept for the
    next, saved in checkpoints and sharded with the columns; what a search leaves is dropped.
    """

    context: Context
    state: dict[str, Any]
    kept: dict[str, Any]  # the state between steps

    def generator(self, stream: str | None = None) -> np.random.Generator:
        """Draws that depend on the seed, the step and `stream` alone, so all ranks make the same.

        `stream` is by default the class's name. Give one if stored runs must survive a renaming.
        """
        return seeds.generator(self.context.seed, stream or type(self).__name__, self.context.step)

    def begin(self, updates: Updates, context: Context) -> None:
        """Set `context` and `state` for a step on these rows, or for a trial of one."""
        self.context, self.state = context, {}
        for name, value in self.kept.items():
            if isinstance(value, KeptRows):
                try:
                    value = updates.adopt(value.values)
                except InputError as error:
                    part = type(self).__name__
                    raise InputError(f"{part} holds state of another size. {error}") from None
            if name.endswith(REMAINDER):
                self.state[name.removesuffix(REMAINDER)] += value
            else:
                self.state[name] = value.copy() if isinstance(value, np.ndarray) else value

    def rows_in_state(self) -> list[Updates]:
        return [value for value in self.state.values() if isinstance(value, Updates)]

    def keep_state(
        self, in_use: Sequence[Updates], computed: Mapping[Updates, torch.Tensor] = {}
    ) -> None:
        """End a step. `in_use` are all rows that may yet be read; `computed` has whole values."""
        for name, value in self.state.items():
            if not isinstance(value, Updates):
                self.kept[name] = value
            elif value in computed:
                self.kept[name] = KeptRows(copy_of(computed[value]))
                self.kept.pop(name + REMAINDER, None)
            elif value.dtype.itemsize > 2:
                self.kept[name] = KeptRows(value.local(self._room(name, in_use)), value.layout)
            else:  # a sum of 16-bit numbers would stop growing after a few hundred terms
                self.kept[name] = KeptRows(rounded := value.local(), value.layout)
                remainder = value - value.adopt(rounded)
                self.kept[name + REMAINDER] = KeptRows(remainder.local(), value.layout)
        self.state = {}

    def _room(self, name: str, in_use: Sequence[Updates]) -> torch.Tensor | None:
        """The memory of a state's past, if it may be overwritten: a history is as large as n rows.

        It may if each new row draws on its own past alone, and no other row in use does.
        """
        rows, past = self.state[name], self.kept.get(name)
        if not (isinstance(past, KeptRows) and rows.fits(past.values)):
            return None
        old = rows.adopt(past.values)
        for user in in_use:
            if (weights := user.weights_on(old)) is not None:
                allowed = np.count_nonzero(weights.diagonal()) if user is rows else 0
                if np.count_nonzero(weights) > allowed:
                    return None
        return past.values[:]  # a new view, since what was measured of the old no longer holds

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. If the state is sharded, every rank must call this."""
        saved: dict[str, Any] = {"rows": {}, "arrays": {}, "values": {}}
        for name, value in self.kept.items():
            if isinstance(value, KeptRows):
                whole = value.layout.gather(value.values) if value.layout else value.values
                saved["rows"][name] = whole.to("cpu", copy=True)
            elif isinstance(value, np.ndarray):
                saved["arrays"][name] = torch.tensor(value)
            else:
                saved["values"][name] = value.item() if isinstance(value, np.generic) else value
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        arrays = {name: value.cpu().numpy() for name, value in saved["arrays"].items()}
        rows = {name: KeptRows(value.clone()) for name, value in saved["rows"].items()}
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


def check_owner(stored_spec: str | None, spec: str) -> None:
    if stored_spec is None or not specs.are_alike(stored_spec, spec):
        raise InputError(f"This state is of {stored_spec or 'something else'}, not of {spec}.")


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
