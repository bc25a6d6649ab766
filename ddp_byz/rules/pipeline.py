"""A rule behind its pre-aggregators, as users and the trainer call it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ddp_byz.errors import BoundError, InputError
from ddp_byz.rules.base import Rule, Stage, lowest
from ddp_byz.rules.earlier_defaults import as_in_format_1
from ddp_byz.rules.part import Context, as_rows, check_owner
from ddp_byz.updates import Updates
from ddp_byz.updates.containers import as_tensor, as_updates
from ddp_byz.updates.geometry import NonFinite

GIANT = 100  # times the median norm


class Aggregate(NamedTuple):
    row: Updates
    values: torch.Tensor  # of shape (1, d)


class Pipeline:
    """Call it on n rows to get one. It keeps its stages' state from call to call."""

    def __init__(self, spec: str, stages: Sequence[Stage], f: int | None, context: Context) -> None:
        self.spec, self.stages, self.f, self.context = spec, stages, f, context
        self.uses_f = any(stage.uses_f for stage in stages)
        self.depends_on_scale = any(stage.depends_on_scale for stage in stages)
        self.needs_reference = stages[-1].needs_reference
        if f is None and self.uses_f:
            raise InputError(f"{spec} needs f, the number of rows that may be forged: pass f=...")

    def __repr__(self) -> str:
        return f"make_rule({self.spec!r}, f={self.f})"

    def __call__(self, x: Any, *, reference: Any = None, counts: Any = None) -> Any:
        """Aggregate an (n, d) tensor or array, or a list of n of one shape.

        `reference` is the server's own update, for `fltrust`; `counts` weights `mean`.
        """
        updates, form = as_updates(x)
        self.check(len(updates))
        self.context.reference = None if reference is None else as_tensor(reference).flatten()
        self.context.counts = None if counts is None else _checked_counts(counts, len(updates))
        values = self.apply(updates).values
        self.context.step += 1
        return form.restore(values)

    def check(self, n: int, f: int | None = None) -> None:
        """Raise BoundError unless n rows are enough."""
        f = (self.f or 0) if f is None else f
        rows = n
        for stage in self.stages:
            if rows < (fewest := stage.fewest_rows(f)):
                has = f"there are {n}" if rows == n else f"{n} leave {rows} after pre-aggregation"
                raise BoundError(
                    f"{self.spec} with f = {f} needs n >= {fewest} rows, but {has}. "
                    "Use more workers, a lower f (--byzantine, --tolerate) or another rule."
                )
            stage.check(rows, f)
            rows = stage.rows_after(rows)

    def largest_f(self, n: int) -> int | None:
        """The most forged rows, up to f, that the rule can take among n; None if n is too few."""
        for f in range(min(self.f or 0, n), -1, -1):
            try:
                self.check(n, f)
            except BoundError:
                continue
            return f
        return None

    def apply(
        self,
        updates: Updates,
        f: int | None = None,
        deliver: Callable[[Updates], torch.Tensor] = Updates.local,
    ) -> Aggregate:
        """One step of the rule, whose state moves on unless it was overwhelmed.

        `deliver` computes the result's values, wherever the caller wants them.
        """
        row = self._run(updates, f)
        if row is None:
            row = updates.full(torch.nan)
            return Aggregate(row, deliver(row))
        values = deliver(row)
        for stage in self.stages:
            stage.keep_state({row: values})
        return Aggregate(row, values)

    def trial(self, updates: Updates, f: int | None = None) -> Updates:
        """What the rule would return, for attacks that search. It changes no state."""
        row = self._run(updates, f)
        return updates.full(torch.nan) if row is None else row

    def _run(self, updates: Updates, f: int | None) -> Updates | None:
        """Run the stages. Rows found not to be finite are dropped, each counting against f."""
        f = (self.f or 0) if f is None else f
        for stage in self.stages:
            spare = f if self.uses_f else max(f, (len(updates) - 1) // 2)
            while True:
                stage.open_state(updates)
                try:
                    keep = _without_giants(updates, spare) if stage.drops_giants else None
                    if keep is None:
                        updates = _checked_rows(stage.aggregate(updates, f), updates, stage)
                        break
                except NonFinite as error:
                    keep = np.flatnonzero(~updates.spoilt_by(error))
                dropped = len(updates) - len(keep)
                if not 0 < dropped <= spare or not len(keep):
                    return None
                updates, f, spare = updates[keep], max(0, f - dropped), spare - dropped
        return updates

    def state_dict(
        self, gather: Callable[[torch.Tensor], torch.Tensor] = torch.clone
    ) -> dict[str, Any]:
        stages = [stage.state_dict(gather) for stage in self.stages]
        return {"spec": self.spec, "step": self.context.step, "stages": stages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.spec != as_in_format_1(state.get("spec", "unknown")):
            check_owner(state, self.spec)
        self.context.step = state["step"]
        for stage, saved in zip(self.stages, state["stages"], strict=True):
            stage.load_state_dict(saved)


def _checked_rows(result: Any, updates: Updates, stage: Stage) -> Updates:
    """The next stage's bound was checked for `rows_after` rows, so there must be that many."""
    rows, promised = as_rows(result, updates, stage), stage.rows_after(len(updates))
    if len(rows) != promised:
        why = "a rule returns" if isinstance(stage, Rule) else "its rows_after(n) is"
        raise InputError(f"{type(stage).__name__} returned {len(rows)} rows, but {why} {promised}.")
    return rows


def _without_giants(updates: Updates, spare: int) -> np.ndarray | None:
    """The rows to keep if some are enormous beside the median row, and can be spared."""
    norms = updates.norms()
    giants = min(spare, int(np.count_nonzero(norms > GIANT * np.sort(norms)[len(norms) // 2])))
    return lowest(norms, len(norms) - giants) if giants else None


def _checked_counts(counts: Any, n: int) -> np.ndarray:
    counts = as_tensor(counts).cpu().double().numpy()
    if counts.shape != (n,) or not (np.isfinite(counts) & (counts > 0)).all():
        raise InputError(f"counts must be {n} positive numbers, one for each row.")
    return counts
