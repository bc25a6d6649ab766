"""Hierarchical routing: clients' rows go to their cohort's edge, and only means to the server."""

import numpy as np
import torch

from ddp_byz.distributed.exchange import Exchange
from ddp_byz.updates import Updates


def cohort_means(
    exchange: Exchange, cohorts: list[np.ndarray], counts: np.ndarray
) -> torch.Tensor | None:
    """FedAvg in each cohort, by sample count. Rank 0 gets the means; other ranks get None.

    Cohorts change every round, so one all-to-all routes them, in place of a group for each.
    """
    ranks, placement, rows = exchange.ranks, exchange.placement, exchange.rows
    cohort_of = np.full(placement.workers, -1)
    for cohort, members in enumerate(cohorts):
        cohort_of[members] = cohort
    edges = np.arange(len(cohorts)) * ranks.size // len(cohorts)
    edge_of = np.where(cohort_of < 0, -1, edges[cohort_of])
    clients = np.flatnonzero(edge_of == ranks.rank)
    if ranks.size == 1:
        arrived = Updates.of([rows])[clients]
    else:
        destinations = edge_of[exchange.own]
        order = destinations.argsort(kind="stable")[np.count_nonzero(destinations < 0) :]
        inbox = rows.new_empty(len(clients), rows.shape[1])
        sends, receives = (
            (np.bincount(which, minlength=ranks.size) * rows.shape[1]).tolist()
            for which in (destinations[order], placement.hosts[clients])
        )
        ranks.all_to_all(inbox.view(-1), rows[order].view(-1), receives, sends)
        arrived = Updates.of([inbox])
    exchange.lap("exchange")

    own = np.flatnonzero(edges == ranks.rank)
    means = rows.new_empty(len(cohorts) if ranks.is_root else len(own), rows.shape[1])
    if len(own):
        weights = (cohort_of[clients] == own[:, None]) * counts[clients]
        (weights / weights.sum(axis=1, keepdims=True) @ arrived).local(means[: len(own)])
    exchange.lap("edges")
    ranks.collect(means[len(own) :], means, np.bincount(edges, minlength=ranks.size).tolist())
    exchange.lap("exchange")
    return means if ranks.is_root else None
