"""What the tables of this package share: options with a range, and optional arguments."""

from collections.abc import Collection
from functools import partial
from typing import Annotated, Any

from ddp_byz import specs
from ddp_byz.errors import check_range


class Range(dict[str, float]):
    """Bounds for `check_range`, as an annotation that can be checked before anything is built."""

    __hash__ = object.__hash__  # type: ignore[assignment]


Count = Annotated[int, Range(at_least=1)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, below=1)]


def find(spec: str, table: specs.Table, kind: str, given: Collection[str]) -> partial[Any]:
    """The function that a spec names, bound to options that lie in their ranges."""
    target = specs.resolve(spec, table, kind, given)
    accepted = specs.parameters(target.func)
    for key, value in target.keywords.items():
        for bounds in getattr(accepted[key].annotation, "__metadata__", ()):
            if isinstance(bounds, Range):
                check_range(f"{specs.parse(spec).name}:{key}", value, **bounds)
    return target


def offer(target: partial[Any], **arguments: Any) -> partial[Any]:
    """`target`, bound to those of the arguments that its signature takes."""
    taken = specs.parameters(target.func)
    return partial(target, **{name: value for name, value in arguments.items() if name in taken})
