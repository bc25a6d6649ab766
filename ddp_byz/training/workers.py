"""A rank's workers, who compute their updates into the rows of one matrix."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ddp_byz import seeds, specs, tasks
from ddp_byz.attacks import Corruption
from ddp_byz.distributed.placement import as_slice
from ddp_byz.training.config import Config
from ddp_byz.training.gradients import Gradients, Tensors, captured, is_capturable
from ddp_byz.training.shares import Shares
from ddp_byz.training.task import Task


class Workers:
    """An update is a gradient or, with local steps, the global weights less the worker's own."""

    def __init__(
        self, config: Config, task: Task, shares: Shares, own: np.ndarray, rows: torch.Tensor
    ) -> None:
        self.config, self.task, self.shares, self.own, self.rows = config, task, shares, own, rows
        # A user's optimiser may not treat each weight on its own, and would then mix workers.
        elementwise = (
            not config.local_steps or specs.parse(config.optimizer).name in tasks.OPTIMIZERS
        )
        self.gradients = Gradients(task, may_batch=elementwise)
        self.losses = rows.new_zeros(len(own))
        self.momenta = torch.zeros_like(rows) if config.momentum else None
        self.buffers = {name: b.new_empty(len(own), *b.shape) for name, b in task.buffers.items()}
        self._weights, self._row_views = task.views(task.weights), task.views(rows)
        shape = len(own), config.local_steps or 1, config.batch_size
        self._inputs, self._labels = (x.new_zeros(*shape, *x.shape[1:]) for x in task.train)
        # A graph fixes the learning rate of local steps, and which workers compute.
        is_fixed = config.cohort_fraction == 1 and not config.local_steps
        self._captures = rows.is_cuda and is_fixed and is_capturable(task.model)
        self._replay: Callable[[], None] | None = None

    def compute(
        self,
        step: int,
        lr: float,
        active: np.ndarray,
        poison: Corruption | None = None,
        poisoned: np.ndarray | None = None,
    ) -> None:
        """Fill the rows of the `active` workers, of whom the `poisoned` spoil their batches."""
        places = active - self.own[0]
        if not len(places):
            return self._reset_buffers()
        self._load_batches(step, active)
        if poison is not None and poisoned is not None:
            for i in np.flatnonzero(np.isin(active, poisoned)):
                self._seed("poison", step, places[i])
                for inputs, labels in zip(self._inputs[i], self._labels[i], strict=True):
                    inputs[:], labels[:] = poison.poison(inputs, labels, self.task.facts)
        if self._captures:
            self._replay = self._replay or captured(partial(self._update_all, places, lr, None))
            self._seed("dropout", step, places[0])
            self._replay()
        else:
            self._update_all(places, lr, step)
        if self.momenta is not None:
            index = as_slice(places)
            self.momenta[index] = self.momenta[index].lerp_(
                self.rows[index], 1 - self.config.momentum
            )
            self.rows[index] = self.momenta[index]

    def _load_batches(self, step: int, active: np.ndarray) -> None:
        count = self._labels.shape[1]
        drawn = np.stack([self.shares.batches(w, step * count, count) for w in active.tolist()])
        index = torch.from_numpy(drawn.ravel()).to(self.task.device, non_blocking=True)
        for source, out in zip(self.task.train, (self._inputs, self._labels), strict=True):
            torch.index_select(source, 0, index, out=out[: len(active)].flatten(0, 2))

    def _seed(self, purpose: str, step: int, place: int) -> None:
        self.task.seed_torch(seeds.derive(self.config.seed, purpose, self.own[place], step))

    def _reset_buffers(self) -> None:
        for name, buffer in self.buffers.items():
            buffer[:] = self.task.buffers[name]

    def _update_all(self, places: np.ndarray, lr: float, step: int | None) -> None:
        self._reset_buffers()
        groups = -(-len(places) // self.gradients.group_size)
        for group in np.array_split(np.arange(len(places)), groups):
            if step is not None:
                self._seed("dropout", step, places[group[0]])
            index, batch = as_slice(places[group]), as_slice(group)
            buffers = {name: buffer[index] for name, buffer in self.buffers.items()}
            update = self._train_locally if self.config.local_steps else self._gradient
            updates, self.losses[index] = update(
                buffers, self._inputs[batch], self._labels[batch], lr
            )
            for name, view in self._row_views.items():
                view[index] = updates[name]
            for name, buffer in self.buffers.items():
                buffer[index] = buffers[name]

    def _gradient(
        self, buffers: Tensors, inputs: torch.Tensor, labels: torch.Tensor, lr: float
    ) -> tuple[Tensors, torch.Tensor]:
        return self.gradients(self._weights, buffers, inputs[:, 0], labels[:, 0], own_weights=False)

    def _train_locally(
        self, buffers: Tensors, inputs: torch.Tensor, labels: torch.Tensor, lr: float
    ) -> tuple[Tensors, torch.Tensor]:
        is_batched = self.gradients.is_batched

        def turned(copies: torch.Tensor) -> torch.Tensor:
            """`vmap` gives a dense layer's gradients transposed, so its weights are kept so."""
            return copies.mT if is_batched and copies.ndim == 3 else copies

        starts = {name: turned(w[None]).contiguous() for name, w in self._weights.items()}
        copies = [w.expand(len(inputs), *w.shape[1:]).clone() for w in starts.values()]
        local = dict(zip(starts, map(turned, copies), strict=True))
        trained = [w if is_batched else w[0] for w in copies]
        optimizer = tasks.make_optimizer(self.config.optimizer, trained, lr)
        losses = []
        for batch in zip(inputs.unbind(1), labels.unbind(1), strict=True):
            gradients, loss = self.gradients(local, buffers, *batch, own_weights=True)
            for weight, gradient in zip(trained, gradients.values(), strict=True):
                weight.grad = turned(gradient).contiguous().view_as(weight)
            optimizer.step()
            losses.append(loss)
            del gradients, gradient  # so that the next step's reuse their memory
            optimizer.zero_grad()
        for start, weights in zip(starts.values(), copies, strict=True):
            torch.sub(start, weights, out=weights)
        return local, torch.stack(losses).mean(dim=0)
