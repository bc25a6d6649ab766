"""A federation small enough for unit tests, and findings made to order."""

import io

import numpy as np
import torch
from torch import nn

from ddp_byz.cohorts import CohortSizes, Findings, Round, draw_cohorts

CLIENTS, INPUTS, LIVE, CLASSES, BATCH = 24, 40, 30, 4, 64
ATTACKERS = list(range(18, 24))
SIZES = CohortSizes(3, 3)


def model(inputs=INPUTS):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(inputs, CLASSES))


class World:
    """Logistic regression on blobs. Each client holds two classes; the last inputs are blank."""

    def __init__(self, seed, attack=None):
        self.attack, self.attackers = attack, set(ATTACKERS if attack else ())
        self.rng, self.generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        self.centres = torch.randn(CLASSES, INPUTS, generator=torch.Generator().manual_seed(0)) / 2
        self.held = torch.tensor(np.array([self.rng.permutation(4)[:2] for _ in range(CLIENTS)]))
        self.weights = nn.utils.parameters_to_vector(model().parameters()).detach()
        self.step = 0

    def round(self):
        labels = self.held.repeat(1, BATCH // 2)
        x = self.centres[labels] + torch.randn(CLIENTS, BATCH, INPUTS, generator=self.generator)
        x[..., LIVE:] = 0
        bad = sorted(self.attackers)
        if self.attack == "backdoor":
            x[bad, : BATCH // 2, -2:], labels[bad, : BATCH // 2] = 3, 0
        weight, bias = self.weights.split([CLASSES * INPUTS, CLASSES])
        logits = x @ weight.view(CLASSES, INPUTS).T + bias
        errors = (logits.softmax(2) - nn.functional.one_hot(labels, CLASSES)) * 0.05 / BATCH
        rows = torch.cat([(errors.mT @ x).flatten(1), errors.sum(1)], 1)
        if self.attack == "negated_model":
            rows[bad] = 2 * self.weights - rows[bad]
        elif self.attack == "reversed":
            rows[bad] *= -1
        elif self.attack == "noise":
            rows[bad] += 0.02 * torch.randn(rows[bad].shape, generator=self.generator)
        elif self.attack == "nan":
            rows[bad, 0] = torch.nan
        cohorts = draw_cohorts(CLIENTS, SIZES, 1, self.rng)
        means = torch.stack([rows[cohort].mean(0) for cohort in cohorts])
        self.step += 1
        return Round(self.step - 1, means, cohorts, self.weights, 0.05)

    def play(self, server):
        round = self.round()
        verdict = server.judge(round)
        if verdict.keep.any():
            self.weights = self.weights - round.means[verdict.keep].mean(0)
        for client, evidence in verdict.removed:
            server.defense.ledger.remove(client, round.step, evidence)
            self.attackers.discard(client)
        return verdict


def clean_run(index):
    world = World(1000 + index)
    for _ in range(60):
        round = world.round()
        yield round
        world.weights = world.weights - round.means.mean(0)


def findings(excess, alignment=np.nan):
    excess = np.asarray(excess, dtype=float)
    alignment = np.broadcast_to(alignment, excess.shape)
    return Findings(excess, excess > 1, excess, alignment, np.zeros(len(excess), dtype=bool), {})


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
