"""An attack with its timing, as users and the trainer call it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ddp_byz.attacks.base import Attack, AttackBase, Corruption
from ddp_byz.common import seeds
from ddp_byz.errors import InputError, check_range
from ddp_byz.rules.part import as_rows, check_owner
from ddp_byz.updates import Updates
from ddp_byz.updates.containers import as_updates
from ddp_byz.updates.geometry import NonFinite


@dataclass(kw_only=True)
class Timing:
    """Keys that every attack takes. An attacker that does not act is honest for that step."""

    start: int = 0  # the number of steps that pass first
    probability: float = 1.0  # of each attacker acting in each step

    def __post_init__(self) -> None:
        check_range("The attack's start", self.start, at_least=0)
        check_range("The attack's probability", self.probability, at_least=0, at_most=1)


class Adversary:
    """Call it on the honest rows to get the f that the attackers send."""

    def __init__(self, spec: str, attack: AttackBase, timing: Timing, f: int) -> None:
        self.spec, self.attack, self.timing, self.f = spec, attack, timing, f
        self.context = attack.context
        self.is_omniscient = isinstance(attack, Attack)
        self.searches_rule = isinstance(attack, Attack) and attack.searches_rule
        self.poisons = isinstance(attack, Corruption) and type(attack).poison != Corruption.poison
        reads_own = isinstance(attack, Corruption) and attack.reads_own
        self.needs_own = reads_own or timing != Timing()
        only_scales = isinstance(attack, Corruption) and attack.only_scales
        self._stores_own = self.needs_own and not (only_scales and timing.probability == 1)

    def __repr__(self) -> str:
        return f"make_attack({self.spec!r}, f={self.f})"

    def __call__(self, honest: Any, own: Any = None) -> Any:
        """The attackers' (f, d) rows.

        `own` is the f updates that they would have sent; by default, each the honest mean.
        """
        if self.poisons and own is None:
            raise InputError(
                f"{self.spec} acts on training data. Run it in the trainer, or pass the updates "
                "of the poisoned data as own=..."
            )
        updates, form = as_updates(honest)
        n = len(updates) + self.f
        self.attack.check(n, self.f)
        if self.searches_rule and self.attack.rule is not None:
            self.attack.rule.check(n)
        attackers = np.arange(len(updates), n)
        acting = self.acting(attackers)
        if len(acting) == self.f > 0:
            sent = self.make(updates if self.is_omniscient else self._own(updates, own), attackers)
        else:
            sent = self._own(updates, own)
            if len(acting):
                acts = np.isin(attackers, acting)
                idle = updates.stack(sent[~acts]).sent_by(np.setdiff1d(np.arange(n), acting))
                made = self.make(idle if self.is_omniscient else sent[acts], acting)
                sent = sent.stack(made)[np.where(acts, self.f + acts.cumsum() - 1, range(self.f))]
        self.context.step += 1
        return form.restore(sent.local(), self.f)

    def _own(self, honest: Updates, own: Any) -> Updates:
        if own is None or not self.f:
            row = honest.mean() if self.needs_own else honest.zeros()
            return (row.stored() if self._stores_own else row).repeat(self.f)
        rows, _ = as_updates(own)
        if (shape := (len(rows), rows.d)) != (self.f, honest.d):
            raise InputError(f"own must hold {self.f} rows of {honest.d}, not {shape}.")
        return honest.adopt(rows.local())

    def acting(self, attackers: np.ndarray) -> np.ndarray:
        """Those of the attackers who act in this step."""
        seed, step = self.context.seed, self.context.step
        if step < self.timing.start:
            return attackers[:0]
        if self.timing.probability == 1:
            return attackers
        draws = np.array([seeds.derive(seed, "acting", worker, step) for worker in attackers])
        return attackers[draws / 2**63 < self.timing.probability]

    def make(self, seen: Updates, attackers: np.ndarray) -> Updates:
        """The attackers' rows: from the honest rows if it is omniscient, else from their own."""
        attack, f = self.attack, len(attackers)
        attack.attackers = attackers
        attack.open_state(seen)
        try:
            if isinstance(attack, Attack):
                rows = as_rows(attack.forge(seen, f), seen, attack)
            else:
                assert isinstance(attack, Corruption)
                rows = as_rows(attack.corrupt(seen), seen, attack)
            attack.keep_state()
        except NonFinite:  # training has diverged
            rows = seen.full(torch.nan)
        if len(rows) not in (1, f):
            raise InputError(f"{self.spec} returned {len(rows)} rows; it must return 1 or {f}.")
        return rows if len(rows) == f else rows.repeat(f)

    def state_dict(
        self, gather: Callable[[torch.Tensor], torch.Tensor] = torch.clone
    ) -> dict[str, Any]:
        return {"spec": self.spec, "step": self.context.step, **self.attack.state_dict(gather)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_owner(state, self.spec)
        self.context.step = state["step"]
        self.attack.load_state_dict(state)
