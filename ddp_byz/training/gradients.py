"""Gradients of a group of workers: all at once by `vmap` where that is faster, else one by one."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.func import grad_and_value, vmap
from torch.nn.functional import cross_entropy
from torch.nn.utils.stateless import _reparametrize_module

from ddp_byz.training.task import Task

Tensors = dict[str, torch.Tensor]
# The most weights, over all its workers, that a group may hold. On a CPU they should stay in
# the cache; on a GPU, larger models fill the device without help.
GROUP_WEIGHTS = {"cpu": 1 << 21, "cuda": 1 << 25}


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
        if self.is_batched and not own_weights:
            return self._of_shared_weights(weights, buffers, inputs, labels)
        leaves = {
            name: (w if own_weights else w[None]).detach().requires_grad_()
            for name, w in weights.items()
        }
        if self.is_batched:
            logits = vmap(self._logits_with, randomness="different")(leaves | buffers, inputs)
            return _backward(logits, labels, leaves)
        # Checkpointed layers run again in the backward pass, and must find the worker's weights.
        with self._holding({name: t.squeeze(0) for name, t in (leaves | buffers).items()}):
            return _backward(self._logits(inputs[0])[None], labels, leaves)

    def _of_shared_weights(
        self, weights: Tensors, *batched: Any, randomness: str = "different"
    ) -> tuple[Tensors, torch.Tensor]:
        """One forward pass serves all workers; only the weights' gradients are kept apart."""

        def loss(
            weights: Tensors, buffers: Tensors, inputs: torch.Tensor, labels: torch.Tensor
        ) -> torch.Tensor:
            chances = self._logits_with(weights | buffers, inputs).log_softmax(dim=1)
            return -chances.gather(1, labels[:, None]).mean()  # vmap's cross_entropy is slow

        return vmap(grad_and_value(loss), (None, 0, 0, 0), randomness=randomness)(weights, *batched)

    def _logits_with(self, state: Tensors, inputs: torch.Tensor) -> torch.Tensor:
        with self._holding(state):
            return self._logits(inputs)

    def _logits(self, inputs: torch.Tensor) -> torch.Tensor:
        with self.task.autocast():
            return self.task.model(inputs).float()

    @contextmanager
    def _holding(self, state: Tensors) -> Iterator[None]:
        """The model with other weights and buffers, as within `functional_call`."""
        after = dict(state)
        with _reparametrize_module(self.task.model, after, tie_weights=True):
            yield
        for name in self.task.buffers:
            if after[name] is not state[name]:  # the model assigned to it
                state[name].copy_(after[name].detach())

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
            self._of_shared_weights(weights, buffers, *batches, randomness=randomness)
        except (RuntimeError, ValueError, TypeError):  # the loop will raise any true fault again
            return False
        return True


def _backward(
    logits: torch.Tensor, labels: torch.Tensor, leaves: Tensors
) -> tuple[Tensors, torch.Tensor]:
    losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    losses = losses.view_as(labels).mean(dim=1)
    found = torch.autograd.grad(losses.sum(), list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, found, strict=True)), losses.detach()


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
    gc.disable()  # freeing an earlier run's graph would spoil the capture
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
    finally:
        gc.enable()
    return graph.replay
