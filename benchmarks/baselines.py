"""What a training step is compared with: its bare gradients, and ByzFL's step.

ByzFL gets our model, and batches cut from tensors on the device, which its own loaders are not.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import torch
from harness import Row
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import ddp_byz
from ddp_byz import tasks
from ddp_byz.config.schema import Config

Step = Callable[[], Iterator[str]]  # runs one step, and names each phase as it ends


def time_steps(step: Step, steps: int, device: str) -> Row:
    """Phases are timed in steps of their own, since waiting for a GPU after each costs time."""
    list(step())
    start = harness.clock(device)
    for _ in range(steps):
        list(step())
    seconds, phases, repeats = (harness.clock(device) - start) / steps, Counter(), 1 + steps // 8
    start = harness.clock(device)
    for _ in range(repeats):
        for phase in step():
            end = harness.clock(device)
            phases[phase], start = phases[phase] + (end - start) / repeats, end
    return {"seconds": seconds, "phases": dict(phases)}


def bare_gradients(config: Config) -> Row:
    """A plain forward and backward pass for each honest worker, on a batch that is at hand."""
    data = tasks.load_dataset(config.dataset, config.data_dir)
    model = tasks.make_model(config.model, data.shape, data.classes).to(config.device)
    inputs, labels = (part[: config.batch_size].to(config.device) for part in data.train)

    def step() -> Iterator[str]:
        for _ in range(config.workers - config.attackers):
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        yield "compute"

    return time_steps(step, config.steps, config.device)


class ByzFL:
    """The loop of ByzFL's own benchmark: Krum under IPM, or FedAvg with no attack."""

    def __init__(self, config: Config) -> None:
        import byzfl
        from byzfl.fed_framework import models

        self.config, data = config, tasks.load_dataset(config.dataset, config.data_dir)
        models.Ours = partial(tasks.make_model, config.model, data.shape, data.classes)
        shared = {
            "model_name": "Ours",
            "device": "cuda:0" if config.device == "cuda" else "cpu",  # "cuda" means DataParallel
            "optimizer_name": {"adam": "Adam", "sgd": "SGD"}[config.optimizer],
            "learning_rate": config.lr,
            "weight_decay": 0.0,
            "milestones": [],
            "learning_rate_decay": 1.0,
        }
        client = {"loss_name": "CrossEntropyLoss", "nb_labels": data.classes, "momentum": 0.0}
        client |= {"LabelFlipping": False, "store_per_client_metrics": False}
        parts = (part.to(config.device).chunk(config.workers) for part in data.train)
        loaders = [self._loader(TensorDataset(*part)) for part in zip(*parts, strict=True)]
        self.clients = [
            byzfl.Client(shared | client | {"training_dataloader": loader})
            for loader in loaders[: config.workers - config.attackers]
        ]
        # Its Krum sums n - f - 1 neighbours, so at f + 1 it is the paper's at f.
        rule = {"krum": "Krum", "mean": "Average"}[config.gar]
        server = {"aggregator_info": {"name": rule, "parameters": {"f": config.f + 1}}}
        self.server = byzfl.Server(
            shared | server | {"pre_agg_list": [], "test_loader": loaders[0]}
        )
        attack = {"name": "InnerProductManipulation", "parameters": {"tau": 2.0}}
        self.attackers = byzfl.ByzantineClient(attack | {"f": config.attackers})
        self._send_model()

    def _loader(self, part: TensorDataset) -> DataLoader:
        batches = BatchSampler(RandomSampler(part), self.config.batch_size, drop_last=True)
        return DataLoader(part, batch_size=None, sampler=batches)

    def _send_model(self) -> None:
        weights = self.server.get_dict_parameters()
        for client in self.clients:
            client.set_model_state(weights)

    def _update(self, client: Any) -> torch.Tensor:
        if self.config.local_steps:
            client.compute_model_update(self.config.local_steps)
            return client.get_flat_parameters()
        client.compute_gradients()
        return client.get_flat_gradients_with_momentum()

    def step(self) -> Iterator[str]:
        honest = [self._update(client) for client in self.clients]
        yield "compute"
        forged = self.attackers.apply_attack(honest)
        yield "attack"
        if self.config.local_steps:
            self.server.update_model_with_weights(honest + forged)
        else:
            self.server.update_model_with_gradients(honest + forged)
        yield "rule and optimiser"
        self._send_model()
        yield "exchange"

    def error(self) -> float:
        """How far its attack and rule are from ours, on its clients' updates."""
        config, honest = self.config, [self._update(client) for client in self.clients]
        forged = ddp_byz.make_attack(config.attack, config.attackers)(honest)
        ours = ddp_byz.aggregate([*honest, *forged], config.gar, config.f)
        theirs = self.server.aggregate(honest + self.attackers.apply_attack(honest))
        return harness.relative_error(theirs, ours)


def byzfl_step(config: Config) -> Row:
    peer = ByzFL(config)
    error = peer.error()
    disagreements = [] if error < 1e-3 else [f"ByzFL's {config.gar} is off by {error:.2g}"]
    return time_steps(peer.step, config.steps, config.device) | {"disagreements": disagreements}
