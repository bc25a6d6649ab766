"""The ways in which rows travel between ranks."""

from ddp_byz.distributed.exchanges.base import Exchange
from ddp_byz.distributed.exchanges.edges import EdgeExchange
from ddp_byz.distributed.exchanges.root import RootExchange
from ddp_byz.distributed.exchanges.sharded import ShardedExchange
from ddp_byz.distributed.ranks import Ranks

__all__ = ["EdgeExchange", "Exchange", "RootExchange", "ShardedExchange", "exchange_class"]


def exchange_class(name: str, ranks: Ranks) -> type[Exchange]:
    return ShardedExchange if name == "sharded" and ranks.size > 1 else RootExchange
