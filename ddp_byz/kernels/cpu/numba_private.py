"""All that we use of Numba beyond its documented interface: how kernels are compiled and cached."""

import contextlib
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.core.cgutils import get_or_insert_function, unpack_tuple
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.core.types import StarArgTuple
from numba.extending import intrinsic

from ddp_byz.common.files import atomic_write

_TRIPLE, _, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {*_features.split(",")}  # of the processor that Numba compiles for, such as "+avx2"
IS_X86 = _TRIPLE.startswith("x86")
_FOLDER = Path(__file__).parent
_SOURCES = b"".join(
    map(Path.read_bytes, [*sorted(_FOLDER.glob("*.py")), _FOLDER / "../networks.py"])
)

# Helpers vanish into their callers, so they need no wrapper for calls from Python.
_BARE: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
inlined: Any = numba.njit(forceinline=True, error_model="numpy", **_BARE)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on the first call, or load the machine code that an earlier process stored."""
    dispatcher: Any = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # a read-only install and home: no folder to cache in
        cache: Any = FunctionCache(function)
        cache._cache_file = _CheckedFiles(Path(cache.cache_path), function.__name__)
        dispatcher._cache = cache
    return dispatcher


class _CheckedFiles:
    """A file for each compilation, headed by a checksum of its contents and of all our sources.

    Numba's own files have no checksum, and outlive a change to a function in another file.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name

    def load(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            stored = self._path(key).read_bytes()
            if stored[:32] == self._checksum(stored[32:]):
                return pickle.loads(stored[32:])
        return None

    def save(self, key: Any, code: Any) -> None:
        contents = dumps(code)
        with contextlib.suppress(OSError), atomic_write(self._path(key)) as file:
            file.write(self._checksum(contents) + contents)

    def _path(self, key: Any) -> Path:
        variant = hashlib.sha256(repr((key, numba.__version__, sys.version)).encode()).hexdigest()
        return self.folder / f"{self.name}.{variant[:24]}.nbc"

    def _checksum(self, contents: bytes) -> bytes:
        return hashlib.sha256(_SOURCES + contents).digest()


def instruction(result: Callable[..., Any]) -> Callable[..., Any]:
    """Make `emit(builder, signature, *values)` callable from kernels; `result` gives its type."""

    def wrap(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *arguments: Any) -> Any:
            returned = result(*arguments)

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                unpacked = unpack_tuple(builder, values[0])
                value = emit(builder, returned(*signature.args[0]), *unpacked)
                return context.get_dummy_value() if returned is numba.types.none else value

            return returned(StarArgTuple.from_types(arguments)), generate

        return intrinsic(typer)

    return wrap


def call(builder: Any, name: str, returned: Any, *values: Any) -> Any:
    """Emit a call of one of LLVM's own functions."""
    signature = ir.FunctionType(returned, [value.type for value in values])
    return builder.call(get_or_insert_function(builder.module, signature, name), values)
