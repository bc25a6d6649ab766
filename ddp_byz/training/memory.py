"""Refuse at once a run whose rows cannot fit."""

import psutil
import torch

from ddp_byz.config.schema import Config
from ddp_byz.distributed.launch import local_ranks
from ddp_byz.distributed.placement import Placement
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.errors import InputError

MODEL_ROWS = 5  # the weights, the result, a gradient and the optimiser's state


def check_memory(config: Config, ranks: Ranks, placement: Placement, row: torch.Tensor) -> None:
    def rows_on(rank: int) -> int:
        own = placement.counts[rank]
        others = config.workers - own
        if config.exchange == "sharded":
            others = -(-config.workers // ranks.size) * (others > 0)
        elif rank not in (0, ranks.size - 1):
            others = 0
        return own * (2 if config.momentum else 1) + others + MODEL_ROWS

    sharing = [rank for rank in local_ranks() if rank < ranks.size] or [ranks.rank]
    if row.is_cuda:
        sharing = sharing[row.device.index :: torch.cuda.device_count()] or sharing
        room = torch.cuda.get_device_properties(row.device).total_memory
    else:
        room = psutil.virtual_memory().total
    if (needed := sum(map(rows_on, sharing)) * row.nbytes) > room:
        raise InputError(
            f"{config.workers:,} workers' updates of {len(row):,} numbers need {needed / 1e9:,.0f} "
            f"GB on {row.device}, which has {room / 1e9:,.0f}. Use fewer --workers, a smaller "
            "--model, or --exchange sharded on more machines."
        )
