"""The names of Numba and Triton that their manuals do not promise. A failure names the lost one."""

import ast
import pkgutil
from pathlib import Path

import numba
import pytest

import ddp_byz

PUBLIC = {"numba", "numba.extending", "triton", "triton.language"}
PRIVATE = [
    "numba.core.caching:FunctionCache.cache_path",
    "numba.core.caching:IndexDataCacheFile.load",
    "numba.core.caching:IndexDataCacheFile.save",
    "numba.core.cgutils:get_or_insert_function",
    "numba.core.cgutils:unpack_tuple",
    "numba.core.codegen:JITCPUCodegen.magic_tuple",
    "numba.core.cpu:CPUTargetOptions._nrt",
    "numba.core.cpu:CPUTargetOptions.no_cfunc_wrapper",
    "numba.core.cpu:CPUTargetOptions.no_cpython_wrapper",
    "numba.core.registry:cpu_target.target_context.get_dummy_value",
    "numba.core.serialize:dumps",
    "numba.core.types:StarArgTuple.from_types",
    "triton:constexpr_function",
    "triton.compiler:CompiledKernel.__getitem__",
]


@pytest.mark.parametrize("name", PRIVATE)
def test_a_private_name_is_still_there(name):
    pytest.importorskip("numba" if name.startswith("numba") else "triton")
    assert pkgutil.resolve_name(name) is not None


def test_numba_still_keeps_its_files_in_dispatcher_cache_cache_file():
    assert numba.njit(cache=True)(lambda: 0)._cache._cache_file


def test_only_two_modules_import_private_parts():
    importers = set()
    for path in Path(ddp_byz.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = {getattr(node, "module", alias.name) for alias in node.names} - PUBLIC
                if any(module.startswith(("numba", "triton")) for module in modules):
                    importers.add(path.stem)
    assert "numba_private" in importers <= {"numba_private", "triton_private"}
