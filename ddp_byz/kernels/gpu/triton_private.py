"""All that we use of Triton beyond its documented interface."""

from typing import Any

from triton import constexpr_function

__all__ = ["constexpr_function", "relaunch"]


def relaunch(kernel: Any, grid: tuple[int, int], values: tuple[Any, ...], stream: int) -> None:
    """Run the compiled kernel that a launch returned, without Triton's slow search for it."""
    kernel[(*grid, 1)](*values, stream=stream)
