"""One step of training, in either mode, on any number of ranks."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ddp_byz import tasks
from ddp_byz.attacks import Corruption
from ddp_byz.attacks.poisoning import Backdoor
from ddp_byz.cohorts import Defense, Server, make_detector
from ddp_byz.common import seeds
from ddp_byz.common.stopwatch import Stopwatch
from ddp_byz.config.schema import Config
from ddp_byz.distributed.buffers import BufferMedian
from ddp_byz.distributed.exchange import exchange_class
from ddp_byz.distributed.placement import place
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.training import attack_state, replica
from ddp_byz.training.batches import Poisoning
from ddp_byz.training.evaluation import evaluate
from ddp_byz.training.memory import check_memory
from ddp_byz.training.modes import Flat, Hierarchical, Metrics
from ddp_byz.training.players import choose_players
from ddp_byz.training.shares import Shares
from ddp_byz.training.task import Task
from ddp_byz.training.workers import Workers


class Trainer:
    def __init__(self, config: Config, ranks: Ranks, task: Task) -> None:
        self.config, self.ranks, self.task = config, ranks, task
        rule, self.adversary, defense = choose_players(config)
        if self.adversary and isinstance(backdoor := self.adversary.attack, Backdoor):
            backdoor.stamp(task.train.inputs[:1].clone(), task.facts)  # refuse it on every rank
        self.shares = Shares(config, task.labels)
        self.steps = config.steps or max(
            1, config.epochs * self.shares.steps_per_epoch // (config.local_steps or 1)
        )
        self.schedule = tasks.make_schedule(config.schedule, self.steps)

        # In hierarchical mode, an attacker's place may go to an honest client at any round.
        all_compute = defense is not None or self.adversary is None or self.adversary.needs_own
        self.computing = config.workers - (0 if all_compute else config.attackers)
        placement = place(config.workers, config.attackers, all_compute, ranks.size)
        check_memory(config, ranks, placement, task.weights)
        kind = exchange_class(config.exchange, ranks)
        attackers = np.array(config.attacker_ids, dtype=int)
        self.exchange = exchange = kind(
            ranks, placement, task.weights, rule, self.adversary, attackers
        )
        self.stopwatch = Stopwatch(task.device)
        exchange.lap = self.stopwatch.lap

        self.workers = Workers(config, task, self.shares, exchange.own, exchange.rows)
        self.mode = self._mode(defense)
        self.server_worker = self._server_worker() if rule.needs_reference else None
        if self.adversary is not None and config.local_steps:
            self.adversary.context.model = task.weights
        self.buffer_median = BufferMedian(exchange)

        self.optimizer, self.ddp = None, None  # with local steps, the workers have the optimiser
        if not config.local_steps:
            trained = list(task.parameters.values())
            self.optimizer = tasks.make_optimizer(config.optimizer, trained, config.lr)
            if ranks.group is not None:
                weak = weakref.proxy(self)  # a cycle through DDP's C++ would never be collected
                self.ddp = replica.wrap(task, exchange, lambda: weak._combine())
            else:
                for name, view in task.views(exchange.result).items():
                    task.parameters[name].grad = view

    def _mode(self, defense: Defense | None) -> Flat:
        shared = self.config, self.exchange, self.shares.counts
        if defense is None:
            return Flat(*shared)
        spec, model = self.config.detector, self.task.model
        detector = make_detector(spec, model) if defense.needs_detector else None
        return Hierarchical(*shared, self.task, Server(detector, defense))

    def _server_worker(self) -> Workers:
        """One more worker, on the server's clean samples. Its update is the rule's reference."""
        row = torch.zeros_like(self.task.weights)[None]
        for rule in (self.exchange.rule, self.adversary and self.adversary.attack.rule):
            if rule:
                rule.context.reference = row
        return Workers(self.config, self.task, self.shares, np.array([self.config.workers]), row)

    def step(self, step: int, logged: bool = False) -> Metrics:
        self.propose(step, logged)
        self.apply()
        return self._metrics

    def propose(self, step: int, logged: bool = False) -> None:
        """Compute the workers' updates and combine them, leaving the model as it is."""
        self.stopwatch.start(logged)
        self._step, self._logged, self._lr = step, logged, self.config.lr * self.schedule(step)
        self._present = self.mode.select(step)
        self._acting = self.exchange.begin(step, self.mode.attackers)
        if len(self._present) < self.config.workers:
            self._acting = np.intersect1d(self._acting, self._present)
        if self.ddp is None:
            self._compute()
            self._combine()
        else:
            self.ddp.zero_grad()
            self.ddp(self._compute).backward()  # the hook calls `_combine`
            self.stopwatch.lap("exchange")

    def _compute(self) -> None:
        own, present = self.exchange.own, self._present
        active = present[(own[0] <= present) & (present < min(own[-1] + 1, self.computing))]
        poisoning = None
        if self.adversary and self.adversary.poisons:
            assert isinstance(self.adversary.attack, Corruption)
            poisoning = Poisoning(self.adversary.attack, self._acting)
        self.workers.compute(self._step, self._lr, active, poisoning)
        if self.server_worker is not None:
            self.server_worker.compute(self._step, self._lr, self.server_worker.own)
        self.stopwatch.lap("compute")

    def _combine(self) -> None:
        # For users' rules and attacks that draw from torch.
        self.task.seed_torch(seeds.derive(self.config.seed, "combine", self._step))
        self._metrics = self.mode.combine(self._step, self._lr, self._acting, self._logged)
        self.stopwatch.lap("diagnostics")

    def apply(self) -> None:
        """Take the same step on every rank."""
        task, workers = self.task, self.workers
        if self.optimizer is None:
            task.weights -= self.exchange.result
        elif not self.mode.waits:
            for group in self.optimizer.param_groups:
                group["lr"] = self._lr
            self.optimizer.step()
        if task.buffers and not self.mode.waits:
            own, computed = workers.buffers, self._present[self._present < self.computing]
            self.buffer_median(list(own.values()), list(task.buffers.values()), computed)
        if workers.momenta is not None and self.mode.newcomers:
            workers.momenta[np.flatnonzero(np.isin(workers.own, self.mode.newcomers))] = 0
        self.stopwatch.lap("update")

    def is_finite(self) -> bool:
        return bool(self.task.weights.sum().isfinite())

    def loss(self) -> float:
        """The honest workers' mean training loss in the last step. Every rank must call it."""
        losses = np.zeros(self.config.workers)
        losses[self.exchange.own] = self.workers.losses.cpu().numpy()
        honest = np.setdiff1d(self._present, self._acting, assume_unique=True)
        return float(self.ranks.sum(losses)[honest if len(honest) else self._present].mean())

    def evaluate(self, with_holdout: bool) -> dict[str, float]:
        holdout = self.shares.holdout[: None if with_holdout else 0]
        return evaluate(self.task, self.ranks, self.adversary and self.adversary.attack, holdout)

    def state_dict(self) -> dict[str, Any]:
        """Complete on rank 0, and the same for any number of ranks. Every rank must call it."""
        exchange, momenta = self.exchange, self.workers.momenta
        state = exchange.state_dict()
        if exchange.attacker_hosts:
            state |= attack_state.from_hosts(exchange, state["attack"])
        if momenta is not None:
            counts = exchange.placement.counts
            others = momenta.new_empty(self.ranks.is_root * sum(counts[1:]), momenta.shape[1])
            parts = self.ranks.collect(others, momenta, counts)
            state["momenta"] = torch.cat([part.cpu() for part in parts]) if parts else None
        optimizer = self.optimizer and self.optimizer.state_dict()
        model, mode = self.task.model.state_dict(), self.mode.state_dict()
        return state | {"model": model, "optimizer": optimizer, "mode": mode}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.task.model.load_state_dict(state["model"])
        self.exchange.load_state_dict({**state, "attack": attack_state.own(self.exchange, state)})
        self.mode.load_state_dict(state["mode"])
        if self.optimizer is not None:
            self.optimizer.load_state_dict(state["optimizer"])
        if self.workers.momenta is not None:
            self.workers.momenta.copy_(state["momenta"][self.workers.own])
