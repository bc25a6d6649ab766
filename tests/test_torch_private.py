"""The names of torch that its manual does not promise. A failure names the one that is gone."""

import ast
import pkgutil
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ddp_byz

PRIVATE = [
    "torch:_foreach_copy_",
    "torch.nn.utils.stateless:_reparametrize_module",
    "torch.distributed:Reducer._get_zeros_like_grad_buckets",
    *(["torch._C:_cuda_getCurrentRawStream"] if torch.backends.cuda.is_built() else []),
]
OF_A_MODULE = ["_forward_hooks", "_forward_pre_hooks"]
OF_DDP = ["_delay_all_reduce_params", "_use_python_reducer"]


@pytest.mark.parametrize("name", PRIVATE)
def test_a_private_name_is_still_there(name):
    assert pkgutil.resolve_name(name) is not None


def attributes_gone():
    ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
    gone = [name for name in OF_A_MODULE + OF_DDP if not hasattr(ddp, name)]
    return gone + ["_orig_mod"] * (not hasattr(torch.compile(ddp, backend="eager"), "_orig_mod"))


def test_the_private_attributes_are_still_there(four_ranks):
    assert four_ranks(attributes_gone)[0] == []


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node).startswith(("torch.", "ddp.")):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def test_one_module_uses_them():
    users = {
        path.stem
        for path in Path(ddp_byz.__file__).parent.rglob("*.py")
        for name in private_names(ast.parse(path.read_text()))
        if name.startswith("_") and not name.endswith("__")
    }
    assert users == {"torch_private"}
