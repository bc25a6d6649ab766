"""Both exchanges, on four real ranks, against the calls that one process makes."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ddp_byz import make_attack, make_rule
from ddp_byz.attacks import ATTACKS
from ddp_byz.distributed.exchange import Exchange, ShardedExchange
from ddp_byz.distributed.placement import Placement, place
from ddp_byz.distributed.ranks import Ranks
from tests.rules.contract import CHAINS

N, F = 13, 2
KINDS = pytest.mark.parametrize("kind", [Exchange, ShardedExchange])


def updates(step, d, device):
    return (torch.randn(N, d, generator=torch.Generator().manual_seed(step)) + 0.5).to(device)


def exchanged(kind, gar, attack, d, device, steps=2, offset=0):
    ranks = Ranks(torch.device(device), dist.group.WORLD)
    rule, like = make_rule(gar, F), torch.empty(d, device=device)
    rule.context.reference = torch.ones_like(like)
    adversary, attackers = make_attack(attack, F, rule), np.arange(N - F, N)
    exchange = kind(ranks, place(N, F, True, 4), like, rule, adversary, attackers)
    results = []
    for step in range(steps):
        exchange.rows[:] = updates(step, d, device)[exchange.own] + offset
        exchange(exchange.begin(step, attackers))
        results.append(exchange.result.cpu().numpy().copy())
        exchange.load_state_dict(exchange.state_dict())
    return np.array(results)


def alone(gar, attack, d, device, steps=2, offset=0):
    rule, reference = make_rule(gar, F), torch.ones(d, device=device)
    forge, results = make_attack(attack, F, rule), []
    rule.context.reference = reference
    for step in range(steps):
        x = updates(step, d, device) + offset
        x[-F:] = forge(x[:-F], own=x[-F:])
        results.append(rule(x, reference=reference).cpu().numpy())
    return np.array(results)


def assert_as_alone(four_ranks, kind, *case, **options):
    first, *others = four_ranks(exchanged, kind, *case, **options)
    for other in others:
        np.testing.assert_array_equal(other, first)
    np.testing.assert_allclose(first, alone(*case, **options), rtol=1e-5, atol=1e-5)
    return first


@KINDS
@pytest.mark.parametrize("gar", CHAINS)
def test_every_rule(four_ranks, kind, gar, device_name):
    assert np.isfinite(assert_as_alone(four_ranks, kind, gar, "alie", 10_103, device_name)).all()


@KINDS
@pytest.mark.parametrize("attack", [*ATTACKS, "alie:start=1", "min_max:probability=0.5"])
def test_every_attack(four_ranks, kind, attack, device_name):
    results = assert_as_alone(
        four_ranks, kind, "centered_clipping", attack, 103, device_name, steps=3
    )
    assert np.isfinite(results).all()


@pytest.mark.parametrize("gar", ["krum", "median", "signguard", "dnc:coordinates=2", "foolsgold"])
def test_fewer_columns_than_ranks(four_ranks, gar):
    assert_as_alone(four_ranks, ShardedExchange, gar, "fang_trim", 3, "cpu")


def test_noise_spans_blocks_and_shards(four_ranks):
    assert_as_alone(
        four_ranks, ShardedExchange, "mean", "seesaw:noise=1", 2_200_001, "cpu", steps=1
    )


def test_shards_agree_on_an_anchor(four_ranks):
    assert_as_alone(four_ranks, ShardedExchange, "multi_krum", "nan", 103, "cpu", offset=1e4)


def whole_tensor_rule(updates, f):
    x = updates.tensor()
    return x[x.norm(dim=1).argmin()]


def test_a_users_rule_on_the_plain_tensor_is_right_when_sharded(four_ranks):
    assert_as_alone(
        four_ranks, ShardedExchange, f"{__name__}.whole_tensor_rule", "none", 103, "cpu"
    )


def traffic_and_memory(kind):
    ranks = Ranks(torch.device("cpu"), dist.group.WORLD)
    exchange = kind(ranks, Placement([1] * 4), torch.empty(1000), make_rule("median"))
    exchange()
    return ranks.bytes_sent / 4000, exchange.inbox.numel() / 1000


def test_no_shard_holds_more_than_one_row_for_each_of_its_workers(four_ranks):
    assert four_ranks(traffic_and_memory, ShardedExchange) == [(1.5, 1)] * 4
    assert four_ranks(traffic_and_memory, Exchange) == [(3, 3), (1, 0), (1, 0), (1, 0)]


def large_sum():
    ranks = Ranks(torch.device("cpu"), dist.group.WORLD)
    return ranks.sum(np.arange(20_001.0).reshape(3, -1) * (ranks.rank + 1))


def test_a_sum_too_large_for_one_round(four_ranks):
    for total in four_ranks(large_sum):
        np.testing.assert_array_equal(total, np.arange(20_001.0).reshape(3, -1) * 10)
