"""What is learnt, on its device: the data, and the model with its weights in one row."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from ddp_byz import tasks
from ddp_byz.attacks.base import DataFacts
from ddp_byz.common import seeds
from ddp_byz.config.schema import Config
from ddp_byz.distributed.buffers import saved_buffers
from ddp_byz.distributed.hook import split_like
from ddp_byz.errors import InputError


class Task:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.device, self._in_bf16 = device, config.precision == "bf16"
        data = tasks.load_dataset(config.dataset, config.data_dir, config.data_layout)
        self.classes, self.labels = data.classes, data.train.labels.numpy()
        self.train, self.test = (tasks.Split(*(x.to(device) for x in s)) for s in data[:2])
        self.seed_torch(seeds.derive(config.seed, "model"))
        self.model = tasks.make_model(config.model, data.shape, data.classes).to(device)
        self._check_fit(config)
        self.parameters: dict[str, torch.Tensor] = {
            name: p for name, p in self.model.named_parameters() if p.requires_grad
        }
        if {p.dtype for p in self.parameters.values()} != {torch.float32}:
            raise InputError(f"The model {config.model} needs trainable weights, all float32.")
        self.weights = torch.cat([p.detach().flatten() for p in self.parameters.values()])
        for name, view in self.views(self.weights).items():
            self.parameters[name].data = view
        self.buffers = saved_buffers(self.model)

    def views(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """A row, or a matrix of them, cut into the parameters' shapes."""
        shaped = split_like(rows, list(self.parameters.values()))
        return dict(zip(self.parameters, shaped, strict=True))

    def seed_torch(self, seed: int) -> None:
        """`torch.manual_seed` is far slower, since it visits every kind of device."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self._in_bf16, cache_enabled=False)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad(), self.autocast():
            yield
        self.model.train()

    @cached_property
    def facts(self) -> DataFacts:
        return DataFacts(self.classes, *(end.item() for end in self.train.inputs.aminmax()))

    def _check_fit(self, config: Config) -> None:
        unfit = f"The model {config.model} does not fit the dataset {config.dataset}."
        sample = self.train.inputs[:2]
        try:
            with self.evaluating():
                logits = self.model(sample)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"{unfit} On inputs of shape {tuple(sample.shape)}: {error}"
            ) from error
        if not torch.is_tensor(logits) or logits.ndim != 2 or logits.shape[1] < self.classes:
            raise InputError(f"{unfit} It must return logits of shape (batch, {self.classes}).")
