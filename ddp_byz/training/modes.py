"""The part of a step that differs between the modes: how updates become one result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ddp_byz.cohorts import CohortSizes, Detector, Round, Server, Verdict, draw_cohorts
from ddp_byz.common import seeds
from ddp_byz.config.schema import Config
from ddp_byz.distributed.edges import cohort_means
from ddp_byz.distributed.exchange import Exchange
from ddp_byz.training.diagnostics import against_honest_mean, attackers_share
from ddp_byz.training.task import Task
from ddp_byz.updates import Updates

Metrics = dict[str, Any]


class Flat:
    """The rule sees every worker's update."""

    def __init__(self, config: Config, exchange: Exchange, counts: np.ndarray) -> None:
        self.config, self.exchange, self.counts = config, exchange, counts
        self.attackers = np.array(config.attacker_ids, dtype=int)
        self.newcomers: list[int] = []  # workers whose place a new one has just taken
        self.detector: Detector | None = None
        self.waits = False  # whether this step leaves the model as it is
        exchange.rule.context.counts = counts

    def select(self, step: int) -> np.ndarray:
        """The workers who take part in a step."""
        return np.arange(self.config.workers)

    def combine(self, step: int, lr: float, acting: np.ndarray, logged: bool) -> Metrics:
        """Set `exchange.result` on every rank. The metrics are complete on rank 0."""
        if (decision := self.exchange(acting)) is None:
            return {}
        attacking = self._mask(acting)
        metrics: Metrics = against_honest_mean(decision, ~attacking) if logged else {}
        if (weights := decision.weights()) is not None:
            metrics |= {"byzantine_weight": attackers_share(weights, attacking), "weights": weights}
        return metrics

    def _mask(self, workers: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.config.workers, dtype=bool)
        mask[workers] = True
        return mask

    def summary(self) -> Metrics:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class Hierarchical(Flat):
    """Edges average cohorts; the server drops those that it flags, and removes clients."""

    def __init__(
        self, config: Config, exchange: Exchange, counts: np.ndarray, task: Task, server: Server
    ) -> None:
        super().__init__(config, exchange, counts)
        self.task, self.server, self.detector = task, server, server.detector
        self.sizes = CohortSizes.parse(config.cohort_size, config.workers)
        self.removals: list[dict[str, Any]] = []
        self.round: Round | None = None  # the last that the server saw
        exchange.rule.context.lasting_workers = False

    def select(self, step: int) -> np.ndarray:
        config, rng = self.config, seeds.generator(self.config.seed, "cohorts", step)
        self._cohorts = draw_cohorts(config.workers, self.sizes, config.cohort_fraction, rng)
        return np.sort(np.concatenate(self._cohorts))

    def combine(self, step: int, lr: float, acting: np.ndarray, logged: bool) -> Metrics:
        exchange, cohorts = self.exchange, self._cohorts
        exchange.attack(acting, np.sort(np.concatenate(cohorts)))
        metrics, removed = {}, []
        if (means := cohort_means(exchange, cohorts, self.counts)) is not None:
            factor = lr / self.config.lr if self.config.local_steps else 1.0
            self.round = Round(step, means, cohorts, self.task.weights, lr, factor)
            verdict = self.server.judge(self.round)
            exchange.lap("defense")
            metrics, removed = self._aggregate(self.round, verdict, acting, logged), verdict.removed
        exchange.ranks.broadcast(exchange.result)
        removed, self.waits = exchange.ranks.share((removed, self.waits))
        self._replace(removed, step)
        exchange.lap("exchange")
        return metrics | self._counts_removed()

    def _aggregate(
        self, round: Round, verdict: Verdict, acting: np.ndarray, logged: bool
    ) -> Metrics:
        exchange, kept = self.exchange, np.flatnonzero(verdict.keep)
        sizes = np.array([self.counts[cohort].sum() for cohort in round.cohorts])
        theirs = self.counts * self._mask(acting)
        tainted = np.array([theirs[cohort].sum() for cohort in round.cohorts]) / sizes
        metrics = _judgement(verdict, tainted > 0)
        # The rule withstands as many cohorts as their number allows. With too few, it waits.
        f = exchange.rule.largest_f(len(kept)) if len(kept) else None
        self.waits = f is None
        if self.waits:
            exchange.result.zero_()
            return metrics | {"byzantine_weight": 0.0}
        exchange.rule.context.counts = sizes
        decision = exchange.decide(Updates.of([round.means])[kept], f)
        if (weights := decision.weights()) is not None:
            metrics["byzantine_weight"] = attackers_share(weights, tainted[kept])
        return metrics | (against_honest_mean(decision, tainted[kept] == 0) if logged else {})

    def _replace(self, removed: list[tuple[int, str]], step: int) -> None:
        self.newcomers = [int(client) for client, _ in removed]
        for client, (_, evidence) in zip(self.newcomers, removed, strict=True):
            attacker = client in self.attackers
            removal = {"client": client, "round": step + 1, "attacker": attacker}
            self.removals.append(removal | {"evidence": evidence})
            self.attackers = self.attackers[self.attackers != client]

    def _counts_removed(self) -> Metrics:
        caught = self.config.attackers - len(self.attackers)
        return {"attackers_removed": caught, "honest_removed": len(self.removals) - caught}

    def summary(self) -> Metrics:
        rounds = [removal["round"] for removal in self.removals if removal["attacker"]]
        last = None if len(self.attackers) else max(rounds, default=None)
        return self._counts_removed() | {"last_attacker_round": last, "removals": self.removals}

    def state_dict(self) -> dict[str, Any]:
        server = self.server.state_dict() if self.exchange.ranks.is_root else None
        return {"server": server, "removals": self.removals, "attackers": self.attackers.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.removals, self.attackers = state["removals"], np.array(state["attackers"], dtype=int)
        if self.exchange.ranks.is_root:
            self.server.load_state_dict(state["server"])


def _judgement(verdict: Verdict, tainted: np.ndarray) -> Metrics:
    flagged = verdict.flagged
    return {
        "cohort_losses": verdict.losses,
        "suspicion": verdict.suspicion,
        "gate": verdict.gate,
        "flagged": int(flagged.sum()),
        "precision": tainted[flagged].mean() if flagged.any() else None,
        "specificity": 1 - flagged[~tainted].mean() if not tainted.all() else None,
    }
