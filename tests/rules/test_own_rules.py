"""Users' own rules and pre-aggregators, named by dotted path."""

import numpy as np
import pytest
import torch

from ddp_byz import InputError, PreAggregator, Rule, Updates, aggregate, make_rule
from ddp_byz.errors import BoundError
from tests import definitions
from tests.rules.contract import assert_close, sample


def shortest(updates, f, count: int = 1):
    return updates[updates.norms().argsort()[:count]].mean()


def in_plain_torch(updates, f):
    return updates.tensor().zero_().add_(updates.tensor()).amax(dim=0)


def doubled(updates, f):
    return 2 * updates


def wrong(updates, f, how):
    rows = updates.tensor()
    return {
        "none": None,
        "array": rows[0].numpy(),
        "short": rows[0, 1:],
        "deep": rows[None],
        "columns": updates.columns(range(2)).mean(),
        "two": updates[:2],
    }[str(how).lower()]


class Smoothed(Rule):
    """State of every kind: rows, an array and a number."""

    def aggregate(self, updates, f):
        self.state["row"] = self.state.get("row", updates.zeros()) / 2 + updates.median()
        self.state.setdefault("norms", np.zeros(len(updates)))
        self.state["norms"] += updates.norms()
        self.state["calls"] = self.state.get("calls", np.int64(0)) + 1
        return self.state["row"]


class FirstThree(PreAggregator):
    def rows_after(self, n):
        return 3

    def aggregate(self, updates, f):
        return updates[:3]


def test_a_function_takes_keys_and_chains(device):
    x = sample(11, 67)
    result = aggregate(torch.tensor(x, device=device), f"nnm+{__name__}.shortest:count=9", 2)
    assert_close(result.cpu().numpy(), definitions.cge(definitions.nnm(x, 2), 2), 1e-12)
    assert_close(aggregate(x, f"{__name__}.doubled+krum", 2), 2 * definitions.krum(x, 2), 0)


def test_rows_that_are_not_finite_are_dropped_for_it():
    x = np.array([[np.nan], [5.0], [3.0]])
    assert aggregate(x, f"{__name__}.shortest", 1) == 3


def test_the_plain_tensor_is_a_copy():
    x = sample(5, 7)
    assert np.array_equal(aggregate(x, f"{__name__}.in_plain_torch", 1), sample(5, 7).max(0))
    assert np.array_equal(x, sample(5, 7))


def test_state_is_kept_and_saved_but_not_after_a_trial():
    x, rule = torch.tensor(sample(5, 7)), make_rule(f"{__name__}.Smoothed", 1)
    rule(x)
    rule.propose(Updates.of([10 * x]), rule.context)
    assert_close(rule(x).numpy(), 1.5 * definitions.median(x.numpy()), 1e-15)
    (saved,) = rule.state_dict()["stages"]
    assert saved["values"] == {"calls": 2}
    assert type(saved["values"]["calls"]) is int
    torch.testing.assert_close(saved["arrays"]["norms"], 2 * x.norm(dim=1))


def test_the_next_stage_is_checked_on_the_rows_that_are_left():
    with pytest.raises(BoundError, match="11 leave 3 after pre-aggregation"):
        aggregate(sample(11, 7), f"{__name__}.FirstThree+krum", 1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        *((f"wrong:how={how}", "tensor of 7 columns") for how in ("none", "array", "short")),
        *((f"wrong:how={how}", "tensor of 7 columns") for how in ("deep", "columns")),
        ("wrong:how=two", "returned 2 rows, but a rule returns 1"),
        ("wrong:how=two+trimmed_mean", r"returned 2 rows, but its rows_after\(n\) is 5"),
        ("FirstThree", "must be a function or a ddp_byz.Rule"),
        ("absent", "Cannot import"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(InputError, match=message):
        aggregate(sample(5, 7), f"{__name__}.{spec}", 1)
