"""How the CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

# Helpers vanish into their callers, so they need no wrapper for calls from Python.
_BARE: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
inlined: Any = numba.njit(forceinline=True, error_model="numpy", **_BARE)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # a read-only install and home: there is no folder to cache in
        return numba.njit(function, nogil=True, error_model="numpy")
