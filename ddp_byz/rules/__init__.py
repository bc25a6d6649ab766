"""Aggregation rules. A new one is a class in a file here, and a line in a table below."""

import inspect
import operator
from functools import lru_cache, partial
from typing import Any

from ddp_byz.common import specs
from ddp_byz.errors import InputError, check_range
from ddp_byz.rules import (
    centered_clipping,
    coordinatewise,
    filters,
    krum,
    medians,
    pre_aggregators,
    signguard,
    spectral,
    subsets,
    trust,
)
from ddp_byz.rules.base import PreAggregator, Rule, Stage
from ddp_byz.rules.part import Context, build
from ddp_byz.rules.pipeline import Pipeline

__all__ = [
    "PRE_AGGREGATORS",
    "RULES",
    "Pipeline",
    "PreAggregator",
    "Rule",
    "aggregate",
    "make_rule",
]

RULES: dict[str, type[Rule]] = {
    "mean": coordinatewise.Mean,
    "median": coordinatewise.Median,
    "trimmed_mean": coordinatewise.TrimmedMean,
    "meamed": coordinatewise.MeaMed,
    "krum": krum.Krum,
    "multi_krum": krum.MultiKrum,
    "bulyan": krum.Bulyan,
    "hc_krum": krum.ClusteringKrum,
    "medoid": medians.Medoid,
    "geometric_median": medians.GeometricMedian,
    "cosine_median": medians.CosineMedian,
    "faba": filters.FABA,
    "cge": filters.CGE,
    "monna": filters.MoNNA,
    "aksel": filters.Aksel,
    "mda": subsets.MDA,
    "smea": subsets.SMEA,
    "caf": spectral.CAF,
    "dnc": spectral.DnC,
    "centered_clipping": centered_clipping.CenteredClipping,
    "signguard": signguard.SignGuard,
    "fltrust": trust.FLTrust,
    "foolsgold": trust.FoolsGold,
}
PRE_AGGREGATORS: dict[str, type[PreAggregator]] = {
    "nnm": pre_aggregators.NNM,
    "bucketing": pre_aggregators.Bucketing,
    "clip": pre_aggregators.Clip,
    "arc": pre_aggregators.ARC,
}


def make_rule(spec: str, f: int | None = None, *, seed: int = 0) -> Pipeline:
    """A rule that withstands f forged rows, and keeps its state from call to call.

    >>> make_rule("nnm+trimmed_mean", f=1)([[1.0], [2.0], [90.0]])
    array([1.5])
    """
    spec, factories = _resolve(spec)
    context = Context(seed)
    stages = [build(factory, base, "aggregate", context) for factory, base in factories]
    return Pipeline(spec, stages, None if f is None else count_of("f", f), context)


def aggregate(x: Any, spec: str, f: int | None = None, *, seed: int = 0, **known: Any) -> Any:
    """Turn n updates into one: an (n, d) tensor or array, or a list of n of one shape.

    The result has the input's kind, dtype and device. `known` is `reference=` or `counts=`.

    >>> aggregate([[1.0], [2.0], [90.0]], "median")
    array([2.])
    """
    return make_rule(spec, f, seed=seed)(x, **known)


def count_of(name: str, value: Any) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}.") from None
    check_range(name, count, at_least=0)
    return count


@lru_cache(maxsize=256)
def _resolve(spec: str) -> tuple[str, list[tuple[partial[Any], type[Stage]]]]:
    *before, last = specs.split_chain(spec)
    factories = [_stage(text, PreAggregator) for text in before] + [_stage(last, Rule)]
    return specs.canonical(spec), factories


def _stage(text: str, base: type[Stage]) -> tuple[partial[Any], type[Stage]]:
    name = specs.parse(text).name
    if base is Rule and name in PRE_AGGREGATORS:
        raise InputError(f"{name} is a pre-aggregator. Follow it with a rule: {name}+median.")
    if base is PreAggregator and name in RULES:
        raise InputError(f"{name} is a rule, so it must come last in a chain.")
    table: specs.Table = RULES if base is Rule else PRE_AGGREGATORS
    kind = "rule" if base is Rule else "pre-aggregator"
    factory = specs.resolve(text, table, kind, given=("updates", "f"))
    if inspect.isclass(factory.func) and not issubclass(factory.func, base):
        raise InputError(f"The {kind} {name} must be a function or a ddp_byz.{base.__name__}.")
    return factory, base
