"""One step's journey: from each rank's rows, past the attackers and the rule, to one result."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ddp_byz.attacks import Adversary
from ddp_byz.distributed.placement import Placement, as_slice
from ddp_byz.distributed.ranks import Ranks, RankShard
from ddp_byz.rules import Pipeline
from ddp_byz.updates import Updates

NO_ONE = np.zeros(0, dtype=int)


class Decision(NamedTuple):
    """What the rule saw and chose. Only ranks that ran it have one."""

    updates: Updates
    result: Updates  # as a sum of the updates, where it is one

    def weights(self) -> np.ndarray | None:
        return self.result.weights_on(self.updates)


class Exchange:
    """Fill `rows` with this rank's updates, and call it on every rank; `result` is then set.

    This is the root exchange: the rows go to rank 0, which runs the rule and broadcasts.
    """

    decides_everywhere = False

    def __init__(
        self,
        ranks: Ranks,
        placement: Placement,
        like: torch.Tensor,
        rule: Pipeline,
        adversary: Adversary | None = None,
        attackers: np.ndarray = NO_ONE,
    ) -> None:
        self.ranks, self.placement, self.rule, self.adversary = ranks, placement, rule, adversary
        self.own = placement.of(ranks.rank)
        self.attacker_hosts: list[int] = np.unique(placement.hosts[attackers]).tolist()
        self.rows = like.new_zeros(len(self.own), len(like))
        self.lap: Callable[[str], None] = lambda phase: None  # told when each phase ends
        self._allocate(like)

    def _allocate(self, like: torch.Tensor) -> None:
        watches = self.adversary is not None and self.adversary.is_omniscient
        receives = self.ranks.is_root or (watches and self.ranks.rank in self.attacker_hosts)
        self.inbox = like.new_empty(receives * (self.placement.workers - len(self.own)), len(like))
        self.result = torch.zeros_like(like)

    def begin(self, step: int, attackers: np.ndarray) -> np.ndarray:
        """Key the draws of the rule and the attack by a step. Returns the attackers who act."""
        self.rule.context.step = step
        if self.adversary is None:
            return NO_ONE
        self.adversary.context.step = step
        return self.adversary.acting(attackers)

    def __call__(
        self, acting: np.ndarray = NO_ONE, present: np.ndarray | None = None
    ) -> Decision | None:
        """`acting` names the workers who attack in this step. The rule is never told.

        Only the rows of the `present` workers count; by default, all.
        """
        present = np.arange(self.placement.workers) if present is None else present
        self.attack(acting, present)
        parts = self.ranks.collect(self.inbox, self.rows, self.placement.counts)
        self.lap("exchange")
        decision = self.decide(Updates.of(parts)[present]) if parts else None
        self.ranks.broadcast(self.result)
        self.lap("exchange")
        return decision

    def decide(self, updates: Updates, f: int | None = None) -> Decision:
        return Decision(updates, self.rule.apply(updates, f, self._deliver).row)

    def _deliver(self, row: Updates) -> torch.Tensor:
        values = row.local(self.result[None])
        self.lap("rule")
        return values

    def attack(self, acting: np.ndarray, present: np.ndarray) -> None:
        """Replace the rows of this rank's attackers by what they send."""
        if self.adversary is None or not len(acting):
            return
        is_own = self.placement.hosts[acting] == self.ranks.rank
        places = acting[is_own] - self.own[0]
        if self.adversary.is_omniscient:
            honest = self._show_attackers(np.setdiff1d(present, acting, assume_unique=True))
            if honest is not None:
                _put(self.adversary.make(honest, acting)[is_own], self.rows, places)
        elif len(places):
            own = Updates.of([self.rows], workers=self.own)[places]
            self.rows[as_slice(places)] = self.adversary.make(own, acting[is_own]).local()
        self.lap("attack")

    def _show_attackers(self, honest: np.ndarray) -> Updates | None:
        """Deliver the honest rows to the ranks that host attackers, and to no others."""
        assert self.adversary is not None
        if not len(honest):
            return None
        if self.adversary.searches_rule and self.adversary.attack.rule is self.rule:
            self._share_rule_state()
        starts = self.placement.starts
        counts = np.diff(np.minimum(starts, honest[-1] + 1)).tolist()
        seen = None
        for host in self.attacker_hosts:
            if parts := self.ranks.collect(self.inbox, self.rows, counts, to=host):
                seen = Updates.of(parts)[honest]
        self.lap("exchange")
        return seen

    def _share_rule_state(self) -> None:
        if self.ranks.size > 1:
            state = self.ranks.share(self.rule.state_dict() if self.ranks.is_root else {})
            if not self.ranks.is_root:
                self.rule.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        """The state that this rank holds: the rule's is on rank 0, the attack's on its hosts."""
        attack = None if self.adversary is None else self.adversary.state_dict(self._whole)
        return {"rule": self.rule.state_dict(self._whole), "attack": attack}

    def _whole(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.clone()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rule.load_state_dict(state["rule"])
        if self.adversary is not None and state["attack"] is not None:
            self.adversary.load_state_dict(state["attack"])


class ShardedExchange(Exchange):
    """Each rank gets a slice of every row's columns, and runs the attack and the rule on it."""

    decides_everywhere = True

    def _allocate(self, like: torch.Tensor) -> None:
        self.shard = shard = RankShard(self.ranks, len(like))
        placement = self.placement
        self.inbox = like.new_empty(placement.workers, shard.stop - shard.start)
        self._slices = like.new_zeros(self.ranks.size, shard.step)
        self.result = self._slices.view(-1)[: len(like)]
        # Every rank's first row arrives first, then every second row: so none needs repacking.
        turns = np.arange(placement.workers) - placement.starts[placement.hosts]
        self._places = turns.argsort(kind="stable").argsort()

    def __call__(self, acting: np.ndarray = NO_ONE, present: np.ndarray | None = None) -> Decision:
        workers = np.arange(self.placement.workers) if present is None else present
        watches = self.adversary is not None and self.adversary.is_omniscient and len(acting) > 0
        if not watches:
            self.attack(acting, workers)
        self._scatter()
        self.lap("exchange")
        if watches and len(honest := np.setdiff1d(workers, acting, assume_unique=True)):
            assert self.adversary is not None
            forged = self.adversary.make(self._updates()[honest], acting)
            _put(forged, self.inbox, self._places[acting])
            self.lap("attack")
        return self.decide(self._updates()[workers])

    def _deliver(self, row: Updates) -> torch.Tensor:
        row.local(self.result[None, self.shard.start : self.shard.stop])
        self.lap("rule")
        self.ranks.complete(self._slices)
        self.lap("exchange")
        return self.result[None]

    def _whole(self, rows: torch.Tensor) -> torch.Tensor:
        """State that is a past result is whole already; any other takes every rank to gather."""
        return rows.clone() if rows.shape[1] == self.shard.d else self.shard.gather(rows)

    def _updates(self) -> Updates:
        workers = np.arange(self.placement.workers)
        return Updates.of([self.inbox], self.shard)[self._places].sent_by(workers)

    def _scatter(self) -> None:
        counts, width, filled = np.array(self.placement.counts), self.inbox.shape[1], 0
        for turn in range(counts.max()):
            senders, sending = counts > turn, turn < len(self.rows)
            out = self.inbox[filled : (filled := filled + senders.sum())].view(-1)
            sent = self.rows[turn] if sending else self.rows.new_empty(0)
            sends = [width * sending for width in self.shard.widths]
            self.ranks.all_to_all(out, sent, (senders * width).tolist(), sends)


def _put(rows: Updates, matrix: torch.Tensor, places: np.ndarray) -> None:
    if isinstance(index := as_slice(places), slice):
        rows.local(matrix[index])
    elif len(places):
        matrix[index] = rows.local()


def exchange_class(name: str, ranks: Ranks) -> type[Exchange]:
    return ShardedExchange if name == "sharded" and ranks.size > 1 else Exchange
