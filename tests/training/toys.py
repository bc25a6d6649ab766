"""Small parts for the trainer's tests, named by dotted path as users name theirs."""

import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from ddp_byz import Corruption, Rule
from ddp_byz.config.schema import Config
from ddp_byz.distributed.launch import pick_device
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.runs.loop import run
from ddp_byz.training.trainer import Trainer

SETTINGS = {"dataset": f"{__name__}.blobs", "model": "logistic", "batch_size": 8, "device": "cpu"}
COHORTS = {
    "mode": "hierarchical",
    "workers": 12,
    "byzantine": 3,
    "cohort_size": "2",
    "local_steps": 2,
}


def blobs(samples=600):
    """Four classes of noisy 6 x 6 images."""
    seeded = torch.Generator().manual_seed(0)
    centres, labels = torch.randn(4, 1, 6, 6, generator=seeded), torch.arange(samples + 200) % 4
    inputs = centres[labels] + torch.randn(len(labels), 1, 6, 6, generator=seeded)
    return (inputs[200:], labels[200:]), (inputs[:200], labels[:200])


def normed(shape, classes, dropout=0.0):
    layers = nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Dropout(dropout), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(48, classes))


class Branching(nn.Module):
    """Neither `vmap` nor a graph can run it."""

    def __init__(self, shape, classes):
        super().__init__()
        self.dense, self.unused = nn.Linear(36, classes), nn.Linear(1, 1)

    def forward(self, x):
        return self.dense(x.flatten(1) if x.sum().item() > 0 else -x.flatten(1))


class Centred(nn.Module):
    """It assigns to its buffer, where BatchNorm writes in place."""

    def __init__(self, shape, classes):
        super().__init__()
        self.dense = nn.Linear(36, classes)
        self.register_buffer("centre", torch.zeros(36))

    def forward(self, x):
        if self.training:
            self.centre = self.centre.lerp(x.flatten(1).mean(dim=0), 0.1)
        return self.dense(x.flatten(1) - self.centre)


class Checkpointed(nn.Sequential):
    def __init__(self, shape, classes):
        super().__init__(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, classes))

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Stale(Corruption):
    """Each attacker sends its update of the step before."""

    def corrupt(self, own):
        sent, self.state["last"] = self.state.get("last", own), own
        return sent


class RandomLabels(Corruption):
    def poison(self, inputs, labels, facts):
        return inputs, torch.randint_like(labels, facts.classes)


def random_row(updates, f):
    return updates[torch.randint(len(updates), ()).item()]


class Interrupted(Rule):
    """The median, whose process sends itself the signal that FAULT names, once, at step 7."""

    uses_f = False

    def aggregate(self, updates, f):
        name, _, marker = os.environ.get("FAULT", "").partition(" ")
        if name and self.context.step == 7 and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.Signals[name])
        return updates.median()


def config(**settings):
    return Config.of(**SETTINGS | {"steps": 12, "log_every": 1} | settings)


def trainer(group=None, attackers=None, **settings):
    made = config(**settings)
    device = pick_device(made.device)
    return Trainer(made, Ranks(device, group), attackers=attackers)


def train(out, resume=False, **settings):
    return run(config(**settings), out, resume=resume, quiet=True)


def train_on_ranks(size, out, resume=False, **settings):
    """For a pool of ranks, of which the first `size` take part."""
    group = dist.new_group(range(size))
    if dist.get_rank() < size:
        ranks = Ranks(pick_device(config(**settings).device), group)
        return run(config(**settings), out, resume=resume, quiet=True, ranks=ranks)


def flags(**settings):
    given = SETTINGS | {"steps": 12, "log_every": 1} | settings
    return [word for key, value in given.items() for word in (f"--{key}", str(value))]


def model_in(folder):
    model = torch.load(folder / "checkpoint.pt", "cpu", weights_only=True)["model"]
    return torch.cat([tensor.flatten().float() for tensor in model.values()])


def metrics_in(folder):
    """Every line but its timings. NaN, which is not JSON, fails."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=int) | {"seconds": None} for line in lines]
