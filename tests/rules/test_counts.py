"""Sample counts are used or refused, and cannot buy the result behind a defence."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ddp_byz import InputError, aggregate, make_rule
from tests.rules.contract import CHAINS, known, sample, tolerated

X, COUNTS = sample(11, 67), np.arange(1.0, 12)


@pytest.mark.parametrize(
    "spec", ["mean", "bucketing+mean", "bucketing:size=4+bucketing+mean", "layerwise+mean"]
)
def test_counts_weight_the_mean(spec):
    np.testing.assert_allclose(aggregate(X, spec, counts=COUNTS), COUNTS @ X / COUNTS.sum())


@pytest.mark.parametrize("spec", CHAINS)
def test_a_rule_that_cannot_use_unequal_counts_refuses_them(spec):
    if spec != "mean":
        with pytest.raises(InputError, match="cannot use unequal counts"):
            aggregate(X, spec, 1, counts=COUNTS, **known(spec, X[0]))


@pytest.mark.parametrize("spec", CHAINS)
def test_a_zero_leaves_the_row_out(spec):
    rows, f = np.vstack([X, np.full((2, 67), np.nan)]), tolerated(spec, 11, 2)
    result = aggregate(rows, spec, f, counts=[5] * 11 + [0, 0], **known(spec, X[0]))
    np.testing.assert_allclose(result, aggregate(X, spec, f, **known(spec, X[0])), atol=1e-12)


@pytest.mark.parametrize("spec", ["clip+mean", "arc+mean", "nnm+mean", "clip+bucketing+mean"])
def test_behind_a_defence_a_claim_counts_no_more_than_the_median(spec):
    claimed, capped = np.append(COUNTS[:10], 1e9), np.minimum(COUNTS, 6)
    result = aggregate(X, spec, 2, counts=claimed)
    np.testing.assert_allclose(result, aggregate(X, spec, 2, counts=capped))
    assert not np.allclose(result, aggregate(X, spec, 2))


def test_counts_follow_a_mappings_keys():
    rows = {"oslo": [1.0], "lima": [5.0]}
    assert aggregate(rows, "mean", counts={"lima": 3, "oslo": 1}) == 4
    with pytest.raises(InputError, match="with its keys"):
        aggregate(rows, "mean", counts={"lima": 3, "rome": 1})


def test_threads_that_share_a_rule_keep_their_counts_apart():
    rule, rows = make_rule("mean"), np.arange(11.0)[:, None].repeat(50_000, axis=1)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: rule(rows, counts=np.eye(11)[i % 11])[0], range(200))
    assert list(results) == [i % 11 for i in range(200)]
