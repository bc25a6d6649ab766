"""Under torchrun the trainer's model is the user's own, in DDP, and the hook makes the step."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import ddp_byz
from ddp_byz.distributed.exchanges import EdgeExchange, RootExchange, ShardedExchange
from ddp_byz.training.assembly import exchange_of, task_of
from ddp_byz.training.worker_data import WorkerData
from tests.training import toys

NORMED = f"{toys.__name__}.normed"


def trainer_and_script(model, exchange):
    settings = {"model": model, "workers": 4, "byzantine": 1, "exchange": exchange}
    settings |= {"gar": "trimmed_mean", "attack": "alie", "optimizer": "sgd", "lr": 0.1}
    trainer = toys.trainer(dist.group.WORLD, **settings)
    task = task_of(trainer.config, torch.device("cpu"))
    data = WorkerData(trainer.config, task.labels)

    ddp = DistributedDataParallel(task.model)
    ddp_byz.register(ddp, gar="trimmed_mean", f=1, attack="alie", exchange=exchange)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    for step in range(5):
        (samples,) = data.batches(dist.get_rank(), step, 1)
        optimizer.zero_grad()
        cross_entropy(ddp(task.train.inputs[samples]), task.train.labels[samples]).backward()
        optimizer.step()
        trainer.step(step)
    return [
        np.concatenate([p.detach().flatten() for p in m.parameters()])
        for m in (trainer.task.model, ddp)
    ]


@pytest.mark.parametrize("exchange", ["root", "sharded"])
@pytest.mark.parametrize(("model", "tolerance"), [(NORMED, 0), ("mlp", 1e-6)])
def test_one_worker_a_rank_equals_a_plain_script_under_register(
    four_ranks, model, tolerance, exchange
):
    for trained, scripted in four_ranks(trainer_and_script, model, exchange):
        np.testing.assert_allclose(trained, scripted, rtol=0, atol=tolerance)


def with_a_fault_in_backward(gar, model):
    """Autograd reaches this fault only through the model's own parameters."""
    trainer = toys.trainer(dist.group.WORLD, gar=gar, model=model)
    if dist.get_rank() == 2:
        next(trainer.task.model.parameters()).register_hook(lambda gradient: gradient + 1e6)
    decision = trainer.decide(0).decision
    gradient = torch.cat([p.grad.flatten() for p in trainer.task.model.parameters()])
    assert trainer.replica.ddp.module is trainer.task.model and gradient.equal(decision.result)
    return gradient.max().item()


@pytest.mark.parametrize("model", [NORMED, "mlp", f"{toys.__name__}.Branching"])
def test_a_real_backward_pass_goes_through_the_hook(four_ranks, model):
    """DDP's own mean would give a quarter of the fault: not the share of one worker in 11."""
    assert (
        four_ranks(with_a_fault_in_backward, "mean", model) == [pytest.approx(1e6 / 11, 0.02)] * 4
    )
    assert max(four_ranks(with_a_fault_in_backward, "median", model)) < 10


@pytest.mark.parametrize(
    ("backend", "device", "settings", "kind"),
    [
        ("nccl", "cuda", {"gar": "nnm+krum", "attack": "seesaw:noise=0.1"}, ShardedExchange),
        ("nccl", "cuda", {"exchange": "root"}, RootExchange),
        ("nccl", "cuda", {"gar": "mine.rule"}, RootExchange),
        ("nccl", "cuda", {"attack": "mine.attack"}, RootExchange),
        ("nccl", "cuda", {"mode": "hierarchical"}, EdgeExchange),
        ("gloo", "cuda", {}, RootExchange),
        ("gloo", "cpu", {}, RootExchange),
    ],
)
def test_rows_are_sharded_by_default_between_gpus_alone(backend, device, settings, kind):
    ranks = SimpleNamespace(backend=backend, device=torch.device(device), size=4)
    assert exchange_of(toys.config(**settings), ranks) is kind
