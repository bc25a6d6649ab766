"""The manual's column "Guarantee", tried at each rule's default keys: both its yes and its no."""

import numpy as np
import pytest

from ddp_byz import aggregate, make_rule
from ddp_byz.rules import RULES
from tests.rules.contract import NO_GUARANTEE, known, tolerated

N, D = 19, 20_011  # more columns than any rule samples


def honest_rows(count, seed=0):
    return np.random.default_rng(seed).normal(0.3, 1, (count, D))


def forgeries(honest, f):
    """Attackers who collude, scatter, or hide in a few coordinates, at every strength."""
    mean, generator = honest.mean(0), np.random.default_rng(1)
    spikes = np.eye(f, D, 17) * np.sqrt(D)
    scattered = generator.normal(size=(f, D))
    shapes = [np.tile(-mean, (f, 1)), spikes, spikes[:1].repeat(f, 0), scattered, scattered + 1]
    # Two pairs that cancel along one direction, to draw the eye from a push along another.
    shapes.append(
        np.resize([1, -1, 0, 0], f)[:, None] * spikes[0]
        + 0.9 * (spikes[-1] * (np.arange(f) > 1)[:, None])
    )
    for shape in shapes:
        for size in (0.5, 3, 30, 90, 1e4):
            yield mean + size * shape


def worst_error(name):
    """In the honest rows' greatest norm."""
    f = tolerated(name, N, 4)
    honest = honest_rows(N - f)
    results = (
        aggregate(np.vstack([honest, forged]), name, f, **known(name, honest[0]))
        for forged in forgeries(honest, f)
    )
    worst = max(np.linalg.norm(result - honest.mean(0)) for result in results)
    return worst / np.linalg.norm(honest, axis=1).max()


@pytest.mark.parametrize("name", sorted(RULES.keys() - NO_GUARANTEE))
def test_a_rule_with_a_guarantee_stays_near_the_honest_mean(name):
    assert worst_error(name) < (6 if name == "witness" else 1.5)  # as its own page says


@pytest.mark.parametrize("name", ["mean", "hc_krum", "dnc", "foolsgold"])
def test_a_rule_without_one_can_be_led_far_away(name):
    assert name in NO_GUARANTEE and worst_error(name) > 5


def test_dnc_sees_every_coordinate():
    honest = np.random.default_rng(0).normal(size=(7, 1_000_000)).astype(np.float32)
    forged = np.tile(honest.mean(0), (4, 1))
    forged[:, 123_456] = 9e4
    assert abs(aggregate(np.vstack([honest, forged]), "dnc", 4)[123_456]) < 2


@pytest.mark.parametrize("spec", ["centered_clipping", "clip+mean"])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_default_radius_follows_the_honest_rows_alone(spec, scale):
    honest, results = scale * honest_rows(7), []
    for size in (1e2, 1e9):
        rule, rows = make_rule(spec), np.vstack([honest, np.tile(-size * honest.mean(0), (4, 1))])
        results.append([rule(rows) for _ in range(5)][-1])
    assert np.linalg.norm(results[0] - honest.mean(0)) < np.linalg.norm(honest, axis=1).max()
    np.testing.assert_allclose(*results, atol=0.02 * scale)
