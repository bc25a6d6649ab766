"""A defence learns nothing but what workers send and, in cohorts, only their means."""

import numpy as np
import pytest
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

from ddp_byz import Rule
from ddp_byz.cohorts import DEFENSES
from ddp_byz.rules import RULES
from ddp_byz.training.calibration import calibrate
from tests.rules.contract import NO_GUARANTEE
from tests.training import toys
from tests.training.toys import COHORTS, trainer

NORMED = f"{toys.__name__}.normed"
SEEN = []


class Snoop:
    """A detector that looks for clients' traces in its model."""

    def __init__(self, model):
        self.model = model

    def score(self, round):
        assert all(p.grad is None for p in self.model.parameters())
        return round.means.norm(dim=1)


class Spy(Rule):
    uses_f = False

    def aggregate(self, updates, f):
        SEEN.append((updates.workers, updates.members, self.context.model.clone(), updates.layers))
        return updates.mean()


def snooped_on():
    settings = COHORTS | {"local_steps": None, "detector": f"{__name__}.Snoop"}
    made = trainer(dist.group.WORLD, **settings)
    calibrate(made)
    flagged = [made.step(step).get("flagged") for step in range(3)]
    assert parameters_to_vector(made.detector.scorer.model.parameters()).equal(made.task.weights)
    return flagged


def test_the_detectors_model_carries_no_gradient(four_ranks):
    assert None not in four_ranks(snooped_on)[0]


def test_buffers_are_the_median_of_the_kept_cohorts_means():
    made = trainer(attack="gaussian:std=100", **COHORTS | {"model": NORMED})
    calibrate(made)
    context, _, decision = made.decide(0)
    kept = [c for c, is_kept in zip(context.cohorts, decision.verdict.keep, strict=True) if is_kept]
    own, counts = made.workers.buffers["1.running_mean"].numpy(), made.data.counts
    means = [np.average(own[cohort], axis=0, weights=counts[cohort]) for cohort in kept]
    assert 0 < len(kept) < 6
    np.testing.assert_allclose(decision.buffers[0], np.median(means, axis=0), rtol=1e-6)


def sent_in_a_round(model):
    """In rows with their buffers, less those of the clients whose edge is another rank."""
    settings = {"defense": "none", "workers": 8, "cohort_size": "2", "model": model}
    made = trainer(dist.group.WORLD, **COHORTS | settings)
    context, _, _ = made.decide(0)
    leaving = sum(
        edge != made.ranks.rank
        for edge, c in enumerate(context.cohorts)
        for w in c
        if w in made.exchange.own
    )
    row = 4 * len(made.task.weights) + 8 * sum(b.numel() for b in made.task.buffers.values())
    return made.ranks.bytes_sent / row - leaving


def test_a_clients_buffers_travel_only_to_its_edge(four_ranks):
    """Beside its clients' rows, each rank sends one mean, and the server its result to three."""
    assert four_ranks(sent_in_a_round, NORMED) == [3, 1, 1, 1]


def test_a_rule_knows_the_model_the_layers_and_lasting_ids():
    made = trainer(
        gar=f"{__name__}.Spy", attack="nan", server_share=0.0, **COHORTS
    )  # so that it keeps every clean cohort
    calibrate(made)
    for step in range(12):
        before = made.task.weights.clone()
        made.step(step)
    workers, members, model, layers = SEEN[-1]
    assert workers is None and model.equal(before) and list(layers) == list(made.task.parameters)
    assert sorted(np.concatenate(members)) == [*range(9), 21, 22, 23]  # 9 to 11 were replaced


def accuracy(attackers, steps, **settings):
    made = trainer(attackers=attackers, **settings)
    calibrate(made)
    for step in range(steps):
        made.step(step)
    return made.evaluate(with_holdout=False)["accuracy"], made.roster.removal_counts()


@pytest.mark.parametrize("attack", ["sign_flip:scale=5", "alie"])
@pytest.mark.parametrize("gar", [name for name in RULES if name != "mean"])
def test_no_rule_does_worse_when_the_attackers_are_not_last(gar, attack):
    settings = {"gar": "monna:trusted=3" if gar == "monna" else gar, "attack": attack}
    settings |= {"byzantine": 2, "lr": 0.05}
    last, *others = (accuracy(places, 20, **settings)[0] for places in ([9, 10], [0, 1], [2, 6]))
    is_beaten_anyway = gar in NO_GUARANTEE and last < 0.25  # chance
    assert min(others) >= last - 0.03 or is_beaten_anyway


@pytest.mark.parametrize("defense", [name for name in DEFENSES if name != "none"])
def test_no_defence_does_worse_when_the_attackers_are_not_last(defense):
    settings = COHORTS | {"defense": defense, "attack": "sign_flip"}
    (last, removed), *others = (
        accuracy(p, 30, **settings) for p in ([9, 10, 11], [0, 1, 2], [1, 5, 6])
    )
    for score, counts in others:
        assert score >= last - 0.03 and counts["attackers_removed"] >= removed["attackers_removed"]
