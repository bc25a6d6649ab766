"""Gradients of a group of workers: all at once by `vmap` where that is faster, else one by one."""

from collections.abc import Callable

import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap

from ddp_byz.training.task import Task

Tensors = dict[str, torch.Tensor]
# The most weights, over all its workers, that a group may hold. On a CPU they should stay in
# the cache; on a GPU, larger models fill the device without help.
GROUP_WEIGHTS = {"cpu": 1 << 20, "cuda": 1 << 25}


class Gradients:
    """Buffers, inputs and labels have a leading dimension for the workers; weights may have."""

    def __init__(self, task: Task, may_batch: bool) -> None:
        self.task = task
        self.group_size = GROUP_WEIGHTS[task.device.type] // len(task.weights)
        self.is_batched = may_batch and self.group_size > 1 and self._batches_well()
        if not self.is_batched:
            self.group_size = 1

    def __call__(
        self,
        weights: Tensors,
        buffers: Tensors,
        inputs: torch.Tensor,
        labels: torch.Tensor,
        own_weights: bool,
    ) -> tuple[Tensors, torch.Tensor]:
        if self.is_batched:
            dimensions = (0 if own_weights else None, 0, 0, 0)
            batched = vmap(grad_and_value(self._loss), dimensions, randomness="different")
            return batched(weights, buffers, inputs, labels)
        leaves = {
            n: (w[0] if own_weights else w).detach().requires_grad_() for n, w in weights.items()
        }
        loss = self._loss(leaves, {n: b[0] for n, b in buffers.items()}, inputs[0], labels[0])
        found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return {n: g[None] for n, g in zip(leaves, found, strict=True)}, loss.detach()[None]

    def _loss(
        self, weights: Tensors, buffers: Tensors, inputs: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        with self.task.autocast():
            logits = functional_call(self.task.model, weights | buffers, (inputs,))
        return nn.functional.cross_entropy(logits.float(), labels)

    def _batches_well(self) -> bool:
        """On a CPU, only dense layers gain, and dropout must be drawn for each worker alone."""
        task, on_cpu = self.task, self.task.device.type == "cpu"
        layers = [m for m in task.model.modules() if next(m.parameters(False), None) is not None]
        if on_cpu and not all(type(layer) is nn.Linear for layer in layers):
            return False
        weights = {name: p.detach() for name, p in task.parameters.items()}
        buffers = {name: torch.stack([b, b]) for name, b in task.buffers.items()}
        batches = (torch.stack([x[:2], x[:2]]) for x in task.train)
        randomness = "error" if on_cpu else "different"
        try:
            vmap(grad_and_value(self._loss), (None, 0, 0, 0), randomness=randomness)(
                weights, buffers, *batches
            )
        except (RuntimeError, ValueError, TypeError):  # the loop will raise any true fault again
            return False
        return True


def is_capturable(model: nn.Module) -> bool:
    """A graph replays kernels, not Python: so only for layers known to have no other effect."""
    known = ("torch.nn.modules.", "torchvision.models.resnet", "ddp_byz.")
    return all(type(m).__module__.startswith(known) for m in model.modules()) and not any(
        isinstance(m, nn.RNNBase) or m._forward_hooks or getattr(m, "momentum", 0) is None
        for m in model.modules()
    )


def captured(work: Callable[[], None]) -> Callable[[], None]:
    """The same GPU work on the same tensors, as one launch."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # libraries choose their kernels and allocate in the first run
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return graph.replay
