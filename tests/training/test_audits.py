"""`--audit`: a mismatch removes, a match acquits, and rounding never convicts."""

import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from ddp_byz.attacks import ATTACKS
from ddp_byz.training.calibration import calibrate
from tests.training import toys
from tests.training.toys import COHORTS, metrics_in, model_in, train, train_on_ranks, trainer

DROPOUT = f"{toys.__name__}.normed:dropout=0.3"
LATE = "nudge:size=0.05,start=4"  # after the first steps, in which everyone is audited


class Unsteady(nn.Module):
    """Like a GPU's kernels, it rounds differently each time, which now and then tips a ReLU."""

    def __init__(self, shape, classes, rounding: float = 1e-7):
        super().__init__()
        self.first, self.last, self.rounding = nn.Linear(36, 64), nn.Linear(64, classes), rounding

    def forward(self, x):
        hidden = self.first(x.flatten(1))
        error = np.random.default_rng().normal(0, self.rounding, hidden.shape[-1])
        return self.last((hidden + hidden.new_tensor(error) * hidden.std().detach()).relu())


def removed_in(steps, **settings):
    made = trainer(**{"audit": 1} | settings)
    calibrate(made)
    for step in range(steps):
        made.step(step)
    return sorted(removal.place for removal in made.aggregator.ledger.removals)


@pytest.mark.parametrize("attack", [name for name in ATTACKS if name not in ("none", "absent")])
def test_every_attacker_is_removed_and_no_one_else(attack):
    assert removed_in(25, attack=f"{attack}:start=4", gar="witness") == [7, 8, 9, 10]


@pytest.mark.parametrize(
    "settings",
    [
        {"gar": "krum", "model": DROPOUT},
        {"gar": "median", "momentum": 0.9},
        {"gar": "mean", "local_steps": 3, "model": DROPOUT, "momentum": 0.5},
        {"gar": "nnm+caf", "precision": "bf16", "model": "mlp", "attack": "nudge:start=4"},
        {"gar": "witness", "removed": "leave", "attack": "label_flip:probability=0.5"},
    ],
    ids=str,
)
def test_with_any_rule_dropout_momentum_local_steps_and_bf16(settings, device_name):
    settings = {"attack": LATE, "device": device_name} | settings
    assert removed_in(40, **settings) == [7, 8, 9, 10]


@pytest.mark.parametrize("more", [{}, {"momentum": 0.5}, {"defense": "none", "removed": "leave"}])
def test_on_the_means_of_cohorts(more):
    assert removed_in(25, attack=LATE, **COHORTS | more) == [9, 10, 11]


@pytest.mark.parametrize(
    "settings",
    [
        {"model": f"{__name__}.Unsteady:rounding=1e-6"},
        {"model": f"{__name__}.Unsteady", "local_steps": 5, "lr": 0.01},
        {"model": f"{__name__}.Unsteady:rounding=1e-4", "precision": "bf16"},
    ],
    ids=str,
)
def test_rounding_never_convicts(settings):
    assert removed_in(40, audit=11, **settings) == []


def test_training_goes_on_when_most_workers_attack(tmp_path):
    settings = {"byzantine": 8, "tolerate": 0, "gar": "witness", "audit": 1, "removed": "leave"}
    summary = train(tmp_path, attack="nan:start=5", lr=0.05, steps=30, **settings)
    assert (summary["attackers_removed"], summary["honest_removed"]) == (8, 0)
    assert summary["accuracy"] > 0.9


def test_a_match_acquits_one_who_only_looked_odd():
    def steps_out(audit):
        made = trainer(gar="witness", audit=audit, batch_size=64)
        made.task.train.inputs[made.data.samples[2]] *= -1  # its data is odd, and it is honest
        return sum(2 in made.step(step)["left_out"] for step in range(40)), made.roster.summary()

    (unaudited, _), (audited, summary) = steps_out(0), steps_out(1)
    assert unaudited > 30 and audited < 5 and summary["removals"] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"gar": "witness", "attack": LATE, "model": DROPOUT, "momentum": 0.5},
        {"gar": "median", "attack": "backdoor:start=4", "exchange": "sharded", "momentum": 0.5},
        COHORTS | {"attack": LATE, "removed": "leave", "defense": "none"},
    ],
    ids=["root", "sharded", "cohorts"],
)
def test_neither_ranks_nor_resuming_change_an_audited_run(four_ranks, settings, tmp_path):
    alone = train(tmp_path / "1", audit=1, steps=14, **settings)
    four_ranks(train_on_ranks, 4, tmp_path / "4", audit=1, steps=4, **settings)
    resumed = four_ranks(train_on_ranks, 3, tmp_path / "4", True, audit=1, steps=14, **settings)[0]
    assert resumed["removals"] == alone["removals"] and alone["attackers_removed"] >= 3
    assert torch.equal(model_in(tmp_path / "4"), model_in(tmp_path / "1"))


def test_the_floor_is_the_honest_workers_alone():
    made = trainer(gar="trimmed_mean", attack="absent")
    decision = made.decide(0).decision
    torch.testing.assert_close(decision.result, made.exchange.rows[:7].mean(dim=0))


def test_the_metrics_the_summary_and_tensorboard_say_who_is_out_and_why(tmp_path):
    train(tmp_path, gar="witness", attack="gaussian:std=100,start=2")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [(w["worker"], w["steps"]) for w in summary["left_out"]] == [
        (w, 10) for w in range(7, 11)
    ]
    assert summary["steps_with_anyone_out"] == 10 / 12
    assert "times as long" in metrics_in(tmp_path)[-1]["left_out"]["7"]
    board = EventAccumulator(str(tmp_path)).Reload()
    assert board.Scalars("left_out/count")[-1].value == 4
    (text,) = board.Tensors("left_out/evidence/text_summary")[-1].tensor_proto.string_val
    assert b"worker 10: its update is" in text
