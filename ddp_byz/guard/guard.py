"""`register`: a robust rule in place of the mean, on anyone's DDP model."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_byz.attacks import Adversary, make_attack
from ddp_byz.distributed.buffers import BufferMedian, saved_buffers
from ddp_byz.distributed.exchange import NO_ONE, Decision, exchange_class
from ddp_byz.distributed.hook import WholeGradient, trained_parameters
from ddp_byz.distributed.placement import Placement
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.distributed.rejections import Rejections, rejected
from ddp_byz.errors import InputError, unknown
from ddp_byz.rules import Pipeline, count_of, make_rule

FORMAT_VERSION = 1


def register(
    ddp_model: nn.Module,
    gar: str,
    f: int | None = None,
    *,
    exchange: Literal["root", "sharded"] = "root",
    process_group: dist.ProcessGroup | None = None,
    attack: str = "none",
    byzantine: int | Iterable[int] | None = None,
    buffers: Literal["median", "local"] = "median",
    scaler: torch.amp.GradScaler | None = None,
    seed: int = 0,
) -> "Guard":
    """Aggregate a DDP model's gradients by the rule `gar`, which withstands f bad ranks.

    Call it on every rank, before the first forward pass. To rehearse a fault, name an `attack`
    and the ranks that make it: `byzantine` is a list of them, or a count of the last (f).
    A rule with a radius or a state needs your `scaler`, if you use one.
    """
    ddp = _supported(getattr(ddp_model, "_orig_mod", ddp_model))  # inside torch.compile's wrapper
    for kind, choice, choices in (
        ("exchange", exchange, ("root", "sharded")),
        ("buffers", buffers, ("median", "local")),
    ):
        if choice not in choices:
            raise unknown(kind, choice, choices)
    members = dist.get_process_group_ranks
    if process_group is not None and members(process_group) != members(ddp.process_group):
        raise InputError("process_group must hold the same ranks as the DDP model's own group.")
    ranks = Ranks(trained_parameters(ddp)[0].device, process_group or ddp.process_group)
    rule = make_rule(gar, f, seed=seed)
    rule.check(ranks.size)
    if rule.needs_reference:
        raise InputError(f"{gar} needs a server with clean data, which DDP lacks. Try median.")
    adversary, attackers = _rehearsal(attack, byzantine, rule, ranks.size, seed)
    return Guard(ddp, ranks, rule, exchange, adversary, attackers, buffers == "median", scaler)


class Guard:
    """What `register` returns. Ranks are numbered within the model's process group."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        ranks: Ranks,
        rule: Pipeline,
        exchange: str,
        adversary: Adversary | None,
        attackers: np.ndarray,
        combines_buffers: bool,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        parameters = trained_parameters(ddp)
        dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters))
        like = parameters[0].new_empty(sum(p.numel() for p in parameters), dtype=dtype)
        kind, placement = exchange_class(exchange, ranks), Placement([1] * ranks.size)
        self._exchange = kind(ranks, placement, like, rule, adversary, attackers)
        self._attackers, self._scaler = attackers, scaler
        self._rejections = Rejections(ranks.size)
        self.steps = 0
        WholeGradient(ddp, self._exchange.rows[0], self._exchange.result, self._step)

        ddp.broadcast_buffers = False  # else rank 0's would overwrite the others'
        saved = saved_buffers(ddp.module) if combines_buffers else {}
        # Modules may replace their buffers, so each is found anew at every step.
        paths = [name.rpartition(".") for name in saved if name not in ddp.parameters_to_ignore]
        self._buffer_homes = [(ddp.module.get_submodule(path), name) for path, _, name in paths]
        self._buffer_median = BufferMedian(self._exchange)
        if scaler is None and rule.depends_on_scale:
            ddp.register_forward_pre_hook(
                functools.partial(_refuse_fp16, rule.spec, like.device.type)
            )

    @property
    def rejections(self) -> dict[int, float]:
        """For each rank, the share of recent steps in which the rule rejected its gradient."""
        return dict(enumerate(self._rejections.shares().tolist()))

    def suspects(self, share: float = 0.5) -> list[int]:
        """The ranks that were rejected in more than a share of recent steps, the worst first."""
        shares = self.rejections
        return sorted((r for r in shares if shares[r] > share), key=lambda rank: -shares[rank])

    @property
    def bytes_sent(self) -> int:
        return self._exchange.ranks.bytes_sent

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. Save rank 0's, and load it on every rank.

        Only a sharded rule whose state is not its result (`foolsgold`) needs all ranks to call it.
        """
        return {
            "format_version": FORMAT_VERSION,
            "steps": self.steps,
            "rejections": self._rejections.state_dict(),
            **self._exchange.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format_version") != FORMAT_VERSION:
            raise InputError(f"This is not a guard's state of format version {FORMAT_VERSION}.")
        self._exchange.load_state_dict(state)
        self._rejections.load_state_dict(state["rejections"])
        self.steps = state["steps"]

    def _step(self) -> None:
        exchange = self._exchange
        scale = self._scaler.get_scale() if self._scaler else 1.0
        if scale != 1:
            exchange.rows.div_(scale)
        decision = exchange(exchange.begin(self.steps, self._attackers))
        self._count_rejections(decision)
        if scale != 1:
            exchange.result.mul_(scale)
        if buffers := [getattr(module, name) for module, name in self._buffer_homes]:
            self._buffer_median(buffers, buffers)
        self.steps += 1

    def _count_rejections(self, decision: Decision | None) -> None:
        ranks = self._exchange.ranks
        verdicts = np.zeros(ranks.size) if decision is None else rejected(decision).astype(float)
        if not self._exchange.decides_everywhere:
            verdicts = ranks.sum(verdicts)
        self._rejections.add(verdicts)


def _supported(ddp: nn.Module) -> DistributedDataParallel:
    if not isinstance(ddp, DistributedDataParallel):
        raise InputError(f"register needs a DistributedDataParallel, not a {type(ddp).__name__}.")
    parameters = trained_parameters(ddp)
    embeddings = (m for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    unsupported = {
        "skip_all_reduce_unused_params": ddp.skip_all_reduce_unused_params,
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "DDP's own mixed_precision (autocast works)": ddp.mixed_precision is not None,
        'optimize_ddp="python_reducer"': ddp._use_python_reducer,
        "sparse gradients": any(m.sparse and m.weight.requires_grad for m in embeddings),
        "complex parameters": any(p.is_complex() for p in parameters),
        "a model on several devices": len({p.device for p in parameters}) > 1,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise InputError(
                f"register needs each rank's whole gradient, and cannot take {feature}."
            )
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    if {p for bucket in buckets for p in bucket.parameters()} != set(parameters):
        raise InputError(
            "A parameter's requires_grad has changed since the model was wrapped in DDP. "
            "Call register right after wrapping it."
        )
    return ddp


def _rehearsal(
    attack: str, byzantine: int | Iterable[int] | None, rule: Pipeline, size: int, seed: int
) -> tuple[Adversary | None, np.ndarray]:
    if make_attack(attack, 0, rule).spec == "none":
        return None, NO_ONE
    if isinstance(byzantine, Iterable):
        attackers = np.unique([count_of("A rank in byzantine", rank) for rank in byzantine])
    else:
        count = count_of("byzantine", (rule.f or 0) if byzantine is None else byzantine)
        attackers = np.arange(size - count, size)
    if not 0 < len(attackers) < size or attackers[-1] >= size:
        raise InputError(f"With an attack, byzantine must name some, not all, of {size} ranks.")
    adversary = make_attack(attack, len(attackers), rule, seed=seed)
    adversary.attack.check(size, len(attackers))
    if adversary.poisons:
        raise InputError(f"{attack} acts on training data, which the hook never sees. Try noise.")
    return adversary, attackers


def _refuse_fp16(rule: str, device_type: str, *_: Any) -> None:
    is_fp16 = torch.get_autocast_dtype(device_type) == torch.float16
    if is_fp16 and torch.is_autocast_enabled(device_type) and torch.is_grad_enabled():
        raise InputError(
            f"{rule} depends on the gradients' scale, which a GradScaler changes. Pass "
            "scaler=... to register; if you use none, scaler=GradScaler(enabled=False)."
        )
