"""`register`: a robust rule in place of the mean, on anyone's DDP model."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_byz.attacks import Adversary, make_attack
from ddp_byz.common import torch_private
from ddp_byz.common.tensors import saved_buffers
from ddp_byz.distributed.aggregator import Aggregator
from ddp_byz.distributed.decision import Submission
from ddp_byz.distributed.exchanges import exchange_class
from ddp_byz.distributed.hook import WholeGradient, trained_parameters
from ddp_byz.distributed.placement import Placement
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.errors import InputError, unknown
from ddp_byz.rules import Pipeline, count_of, make_rule
from ddp_byz.rules.context import NO_ONE, Context
from ddp_byz.rules.ledger import Ledger
from ddp_byz.updates.layout import Layout

FORMAT_VERSION = 2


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

    Call it on every rank, before the first forward pass.

    Args:
        ddp_model: A `DistributedDataParallel`, compiled or not.
        gar, f: The rule or chain, and how many ranks may be bad.
        exchange: Who runs the rule: rank 0, or every rank on its slice of the gradient.
        process_group: A group of the model's ranks to carry the exchange; by default its own.
        attack, byzantine: A fault to rehearse, and its ranks: a list, or a count of the last (f).
        buffers: Whether buffers become the median of all ranks' own, or stay each rank's.
        scaler: Your `GradScaler`, if you use one. A rule with a radius or a state needs it.
        seed: Keys the draws of the rule and the attack.

    Example: `guard = register(DistributedDataParallel(net), gar="trimmed_mean", f=1)`.
    """
    ddp = _supported(torch_private.uncompiled(ddp_model))
    for kind, choice, choices in (
        ("exchange", exchange, ("root", "sharded")),
        ("buffers", buffers, ("median", "local")),
    ):
        if choice not in choices:
            raise unknown(kind, choice, choices)
    members = dist.get_process_group_ranks
    if process_group is not None and members(process_group) != members(ddp.process_group):
        raise InputError("process_group must hold the same ranks as the DDP model's own group.")
    parameters = trained_parameters(ddp)
    device = next(iter(parameters.values())).device
    ranks = Ranks(device, process_group or ddp.process_group)
    rule = make_rule(gar, f, seed=seed)
    rule.check(ranks.size)
    if rule.needs_reference:
        raise InputError(f"{gar} needs a server with clean data, which DDP lacks. Try median.")
    adversary, attackers = _rehearsal(attack, byzantine, rule, ranks.size, seed)
    layout = Layout.of_layers({name: p.numel() for name, p in parameters.items()})
    dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters.values()))
    aggregator = Aggregator(
        exchange_class(exchange, ranks)(ranks, Placement([1] * ranks.size), layout, dtype),
        rule,
        Ledger(ranks.size),
        adversary=adversary,
        attackers=attackers,
        finds_rejections=True,
    )
    guard = Guard(ddp, aggregator, attackers, buffers == "median", scaler)
    if scaler is None and rule.depends_on_scale:
        ddp.register_forward_pre_hook(functools.partial(_refuse_fp16, rule.spec, device.type))
    return guard


class Guard:
    """What `register` returns. Ranks are numbered within the model's process group."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        aggregator: Aggregator,
        attackers: np.ndarray,
        combines_buffers: bool,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._aggregator, self._attackers, self._scaler = aggregator, attackers, scaler
        self.steps = 0
        exchange, ranks = aggregator.exchange, aggregator.ledger.ids
        parameters = list(trained_parameters(ddp).values())
        seed = aggregator.rule.context.seed
        self._context = Context(seed=seed, parameters=parameters, ids=ranks, present=ranks)
        WholeGradient(ddp, exchange.rows[0], exchange.result).when_whole = self._step

        saved = saved_buffers(ddp.module) if combines_buffers else {}
        # Modules may replace their buffers, so each is found anew at every step.
        paths = [name.rpartition(".") for name in saved if name not in ddp.parameters_to_ignore]
        self._buffer_homes = [(ddp.module.get_submodule(path), name) for path, _, name in paths]

    @property
    def rejections(self) -> dict[int, float]:
        """For each rank, the share of recent steps in which the rule rejected its gradient."""
        return dict(enumerate(self._aggregator.ledger.suspicion.tolist()))

    def suspects(self, share: float = 0.5) -> list[int]:
        """The ranks that were rejected in more than a share of recent steps, the worst first."""
        shares = self.rejections
        return sorted((r for r in shares if shares[r] > share), key=lambda rank: -shares[rank])

    @property
    def bytes_sent(self) -> int:
        """So far, by this rank."""
        return self._aggregator.exchange.ranks.bytes_sent

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. Save rank 0's, and load it on every rank.

        Only a sharded rule whose state is not its result (`foolsgold`) needs all ranks to call it.
        """
        state = {"format_version": FORMAT_VERSION, "steps": self.steps}
        return state | self._aggregator.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, which may be of another number of ranks."""
        if state.get("format_version") not in range(1, FORMAT_VERSION + 1) or "steps" not in state:
            raise InputError(
                f"This is not a guard's state of format version 1 to {FORMAT_VERSION}."
            )
        if state["format_version"] == 1:
            counts, steps = state["rejections"]["counts"], state["rejections"]["steps"]
            shares = [count / max(steps, 1) for count in counts]
            state = {**state, "ledger": {"suspicion": shares, "steps": steps}}
        self._aggregator.load_state_dict(state)
        self.steps = state["steps"]

    def _step(self) -> None:
        aggregator, context = self._aggregator, replace(self._context, step=self.steps)
        adversary, scale = aggregator.adversary, self._scaler.get_scale() if self._scaler else 1.0
        if scale != 1:
            aggregator.exchange.rows.div_(scale)
        buffers = [getattr(module, name).data for module, name in self._buffer_homes]
        attacking = adversary.acting(self._attackers, context) if adversary else NO_ONE
        context = adversary.taking_part(attacking, context) if adversary else context
        submission = Submission(buffers=[buffer[None] for buffer in buffers], attacking=attacking)
        decision = aggregator.step(submission, context)
        if scale != 1:
            decision.result.mul_(scale)
        torch_private.copy_each(buffers, decision.buffers)
        self.steps += 1


def _supported(ddp: nn.Module) -> DistributedDataParallel:
    if not isinstance(ddp, DistributedDataParallel):
        raise InputError(f"register needs a DistributedDataParallel, not a {type(ddp).__name__}.")
    parameters = trained_parameters(ddp).values()
    embeddings = (m for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    unsupported = {
        "skip_all_reduce_unused_params": ddp.skip_all_reduce_unused_params,
        "delay_all_reduce_named_params": torch_private.delays_all_reduce(ddp),
        "DDP's own mixed_precision (autocast works)": ddp.mixed_precision is not None,
        'optimize_ddp="python_reducer"': torch_private.uses_python_reducer(ddp),
        "sparse gradients": any(m.sparse and m.weight.requires_grad for m in embeddings),
        "complex parameters": any(p.is_complex() for p in parameters),
        "a model on several devices": len({p.device for p in parameters}) > 1,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise InputError(
                f"register needs each rank's whole gradient, and cannot take {feature}."
            )
    if torch_private.reduced_parameters(ddp) != set(parameters):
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
