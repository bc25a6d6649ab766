"""Finds the fastest peer at its fastest input kind, in little time, and checks each one's result.

All run first on a slice of the columns, which predicts their time. The prediction favours them,
as a slice stays in the cache. One is left out only if it is slow, and even that prediction is well
behind another's full time. A call that would pass the limit is timed on fewer columns and scaled.
"""

import math
from typing import NamedTuple

import harness
import torch
from cases import Case
from harness import Row
from peers import Peer, kinds, peers_of

SCREENED_VALUES = {"cpu": 1 << 20, "cuda": 1 << 22}
FEW_COLUMNS = 64
HOPELESS = 1.5  # times the best
BFLOAT16_TOLERANCE = 2e-2


class Budget(NamedTuple):
    repeat: float  # seconds for which a call is repeated
    limit: float  # seconds that one call of a peer may take


def race(case: Case, x: torch.Tensor, budget: Budget) -> list[Row]:
    """A record for each peer and kind; those that ran to the end have `seconds`."""
    entrants = [(peer, kind) for peer in peers_of(case) for kind in kinds(peer, x)]
    screened = [(_screen(case, peer, kind, x), peer) for peer, kind in entrants]
    screened.sort(key=lambda pair: pair[0].get("predicted", math.inf))
    best = math.inf
    for record, peer in screened:
        if "failed" in record or record["predicted"] > max(budget.repeat, HOPELESS * best):
            continue
        try:
            record |= _time(case, peer, record, x, budget)
            best = min(best, record["seconds"])
        except Exception as error:
            record["failed"] = harness.failure(error)
        if "failed" in record:
            harness.release(x.device.type)
    return [record for record, _ in screened]


def disagreements(case: Case, records: list[Row]) -> list[str]:
    return [
        f"{case.name} at n = {case.n}: {r['peer']} ({r['kind']}) is off by {r['error']:.2g}"
        for r in records
        if r.get("agrees") is False
    ]


def _screen(case: Case, peer: Peer, kind: str, x: torch.Tensor) -> Row:
    record, device = {"peer": peer.library, "kind": kind, "differs": peer.differs}, x.device.type
    few, narrow = first_columns(x, FEW_COLUMNS), first_columns(x, SCREENED_VALUES[device] // case.n)
    try:
        # A GPU's allocator and libraries warm up for each size anew.
        peer.make()(peer.giver(narrow if device == "cuda" else few, kind)())
        seconds, result = harness.timed(peer.make(), peer.giver(narrow, kind)(), device)
        record |= check(case, peer, narrow, result)
        fixed = (
            0.0 if narrow is x else harness.timed(peer.make(), peer.giver(few, kind)(), device)[0]
        )
    except Exception as error:
        return record | {"failed": harness.failure(error)}
    return record | {"fixed": fixed, "predicted": _scaled(seconds, fixed, narrow, x)}


def _time(case: Case, peer: Peer, record: Row, x: torch.Tensor, budget: Budget) -> Row:
    device, share = x.device.type, min(1, budget.limit / record["predicted"])
    part = first_columns(x, max(SCREENED_VALUES[device] // case.n, int(share * x.shape[1])))
    call, give = peer.make(), peer.giver(part, record["kind"])
    seconds, result = harness.timed(call, give(), device)
    checked = check(case, peer, part, result)
    del result
    # However slow, it runs again: a first call also pays for memory that was never touched.
    seconds = min(seconds, harness.median_seconds(call, give, device, budget.repeat))
    return {
        "seconds": _scaled(seconds, record["fixed"], part, x),
        "columns": part.shape[1],
    } | checked


def _scaled(seconds: float, fixed: float, part: torch.Tensor, x: torch.Tensor) -> float:
    """From the time on a part to that on all columns. The cost of a tiny call is paid once."""
    return seconds + max(0, seconds - fixed) * (x.shape[1] / part.shape[1] - 1)


def check(case: Case, peer: Peer, x: torch.Tensor, result: object) -> Row:
    """`agrees` is None where the peer computes something else on purpose."""
    if peer.differs and not peer.equals:
        return {"agrees": None}
    expected = (peer.equals or case).ours()(x)
    error = harness.relative_error(result, expected)
    tolerance = BFLOAT16_TOLERANCE if x.dtype == torch.bfloat16 else peer.tolerance
    if error <= tolerance:
        return {"agrees": True, "error": error}
    # A peer's long sums drift in low precision. If that is all, it meets our result in float64.
    try:
        exact = peer.make()(peer.giver(x.double(), kinds(peer, x)[0])())
    except Exception:
        return {"agrees": False, "error": error}
    rest = harness.relative_error(exact, expected)
    return {"agrees": rest <= tolerance, "error": error, "error_in_float64": rest}


def first_columns(x: torch.Tensor, width: int) -> torch.Tensor:
    """The first columns, scaled so that distances, and so the peers' iterations, stay the same."""
    return x if width >= x.shape[1] else x[:, :width] * (x.shape[1] / width) ** 0.5
