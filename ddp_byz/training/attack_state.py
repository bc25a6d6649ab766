"""An attack's state in a checkpoint. It lives on the ranks that host attackers.

An omniscient attack has the same state on all of them. A corruption sees only its own rank's
rows, so what it keeps of them is saved for each rank.
"""

from collections.abc import Mapping
from typing import Any

from ddp_byz.distributed.aggregator import Aggregator
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.errors import InputError


def from_hosts(aggregator: Aggregator, local: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's entries. Every rank must call it, with the state that it holds."""
    assert aggregator.adversary is not None
    ranks, hosts = aggregator.exchange.ranks, aggregator.attacker_hosts.tolist()
    if aggregator.adversary.is_omniscient:
        return {"attack": ranks.share(local, hosts[-1])}
    states = {host: ranks.share(local, host) for host in hosts}
    last = states[hosts[-1]]
    if any(s["rows"] or s["arrays"] or s["values"] != last["values"] for s in states.values()):
        return {"attack": None, "attack_by_rank": states, "ranks": ranks.size}
    return {"attack": last}


def own(ranks: Ranks, checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    if "attack_by_rank" not in checkpoint:
        return checkpoint["attack"]
    if (size := checkpoint["ranks"]) != ranks.size:
        raise InputError(
            "This run's attack keeps state about the attackers of each rank. "
            f"Resume it on as many ranks as before: {size}."
        )
    return checkpoint["attack_by_rank"].get(ranks.rank)
