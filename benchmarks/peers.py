"""How ByzFL, ByzPy and the krum package are asked for each of our rules and attacks."""

import importlib
from collections.abc import Callable
from functools import cache, reduce
from statistics import NormalDist
from typing import Any, NamedTuple

import harness
import torch
from cases import Case

# ByzFL and krum stack a list into one of these first; ByzPy takes only lists.
KINDS = {"byzfl": ("tensor", "array"), "byzpy": ("list",), "krum": ("tensor",)}
MODULES = {"byzfl": "byzfl", "byzpy": "byzpy.attacks", "krum": "krum.primitives.aggregators"}


class Peer(NamedTuple):
    library: str
    make: Callable[[], Callable]
    differs: str = ""  # how its definition differs from ours
    equals: Case | None = None  # what it then computes, if we can too
    tolerance: float = 1e-3
    writes_input: bool = False

    def giver(self, x: torch.Tensor, kind: str) -> Callable[[], Any]:
        if self.writes_input:
            return lambda: as_kind(x.clone(), kind)
        given = as_kind(x, kind)
        return lambda: given


def as_kind(x: torch.Tensor, kind: str) -> Any:
    return list(x) if kind == "list" else x.numpy() if kind == "array" else x


def kinds(peer: Peer, x: torch.Tensor) -> list[str]:
    has_array = x.device.type == "cpu" and x.dtype != torch.bfloat16
    return [kind for kind in KINDS[peer.library] if kind != "array" or has_array]


@cache
def is_installed(library: str) -> bool:
    try:
        importlib.import_module(MODULES[library])
    except ImportError as error:
        print(f"No {library} ({harness.failure(error)}): run benchmarks/install_peers.sh")
        return False
    return True


def peers_of(case: Case) -> list[Peer]:
    table = _attacks(case.n, case.f) if case.is_attack else _rules(case.n, case.f)
    return [peer for peer in table.get(case.name, []) if is_installed(peer.library)]


def _load(package: str, path: str) -> Any:
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def _byzfl(name: str, *args: Any, **options: Any) -> Peer:
    return Peer("byzfl", lambda: _load("byzfl", name)(*args, **options))


def _byzpy(path: str, *args: Any, **options: Any) -> Peer:
    def make() -> Callable:
        part = _load("byzpy", path)(*args, **options)
        if path.startswith("attacks"):
            return lambda honest: part.apply(honest_grads=honest)
        return part.pre_aggregate if path.startswith("pre_") else part.aggregate

    return Peer("byzpy", make)


def _krum(path: str, **options: Any) -> Peer:
    def make() -> Callable:
        part, given = _load("krum.primitives", path), dict(options)
        if "aggregator" in given:
            given["aggregator"] = _load("krum.primitives", given["aggregator"])
        call = part.generate if path.startswith("attacks") else part.aggregate
        return lambda x: call(x, **given)

    return Peer("krum", make)


def _chain(*stages: Peer, **facts: Any) -> Peer:
    def make() -> Callable:
        calls = [stage.make() for stage in stages]
        return lambda x: reduce(lambda rows, call: call(rows), calls, x)

    return Peer(stages[0].library, make, **facts)


def _rules(n: int, f: int) -> dict[str, list[Peer]]:
    def columnwise(name: str, *args: Any) -> Peer:
        return _byzpy(f"aggregators.coordinate_wise.{name}", *args)

    def geometric(name: str, *args: Any, **options: Any) -> Peer:
        return _byzpy(f"aggregators.geometric_wise.{name}", *args, **options)

    def normwise(name: str, *args: Any, **options: Any) -> Peer:
        return _byzpy(f"aggregators.norm_wise.{name}", *args, **options)

    def krum(path: str, **options: Any) -> Peer:
        return _krum(f"aggregators.{path}", n=n, f=f, **options)

    # ByzFL and ByzPy sum n - f - 1 neighbours, so their Krum at f + 1 is the paper's at f.
    krums = [_byzfl("Krum", f + 1), geometric("Krum", f + 1)]
    neighbours = {"differs": "n-f-1 neighbours", "equals": Case(f"multi_krum:m={n - f}", n, f - 1)}
    lower, power = "" if n % 2 else "the lower median", "power iteration"
    medians = [_byzfl("Median"), columnwise("CoordinateWiseMedian")._replace(differs=lower)]
    trimmed = [_byzfl("TrMean", f), columnwise("CoordinateWiseTrimmedMean", f)]
    clipping = [
        _byzfl("CenteredClipping", L=3, tau=1.0),
        normwise("CenteredClipping", c_tau=1.0, M=3, init="zero"),
    ]
    nnm = [_byzfl("NNM", f), _byzpy("pre_aggregators.NearestNeighborMixing", f)]
    arc = [_byzfl("ARC", f), _byzpy("pre_aggregators.ARC", f)]
    clip = [_byzfl("Clipping", 1.5), _byzpy("pre_aggregators.Clipping", 1.5)]
    buckets = [_byzfl("Bucketing", 2), _byzpy("pre_aggregators.Bucketing", 2)]
    return {
        "mean": [_byzfl("Average"), krum("average.Average")],
        "median": [*medians, krum("median.Median")],
        "trimmed_mean": [*trimmed, krum("trimmed_mean.TrimmedMean")],
        "meamed": [_byzfl("Meamed", f), columnwise("MeanOfMedians", f)._replace(differs=lower)],
        "krum": [*krums, krum("krum.Krum")],
        "multi_krum": [
            _byzfl("MultiKrum", f)._replace(**neighbours),
            geometric("MultiKrum", f, n - f)._replace(**neighbours),
            krum("multikrum.MultiKrum", m=n - f),
        ],
        "bulyan": [krum("bulyan.Bulyan")._replace(differs="a trimmed mean of Multi-Krum's means")],
        "medoid": [krum("medoid.Medoid")],
        "geometric_median": [
            geometric("GeometricMedian", init="mean"),
            krum("geometric_median.GeometricMedian"),
        ],
        "geometric_median:iterations=3,nu=0.1": [_byzfl("GeometricMedian", nu=0.1, T=3)],
        "cge": [normwise("ComparativeGradientElimination", f)],
        "monna": [_byzfl("MoNNA", f), geometric("MoNNA", f)],
        "aksel": [krum("aksel.Aksel")],
        "mda": [_byzfl("MDA", f), geometric("MinimumDiameterAveraging", f), krum("brute.Brute")],
        "smea": [_byzfl("SMEA", f)._replace(differs=power), geometric("SMEA", f)],
        "caf": [peer._replace(differs=power) for peer in (_byzfl("CAF", f), normwise("CAF", f))],
        "centered_clipping:tau=1": clipping,
        "nnm+trimmed_mean": [_chain(nnm[i], trimmed[i]) for i in (0, 1)],
        "nnm+krum": [_chain(nnm[i], krums[i]) for i in (0, 1)],
        "arc+nnm+trimmed_mean": [
            _chain(arc[0], nnm[0], trimmed[0], writes_input=True),
            _chain(arc[1], nnm[1], trimmed[1]),
        ],
        "clip:radius=1.5+median": [
            _chain(clip[0], medians[0], writes_input=True),
            _chain(clip[1], medians[1], differs=lower),
        ],
        "bucketing+centered_clipping:tau=1": [
            _chain(buckets[i], clipping[i], differs="other random draws") for i in (0, 1)
        ],
    }


def _attacks(n: int, f: int) -> dict[str, list[Peer]]:
    def rows(peer: Peer, draws: int = 1, **facts: Any) -> Peer:
        """The attackers' f rows, on the input's device, from a peer that forges one at a time."""

        def make() -> Callable:
            forge = peer.make()

            def forge_all(honest: Any) -> torch.Tensor:
                like = torch.as_tensor(honest[0])
                made = [torch.as_tensor(forge(honest)).to(like) for _ in range(draws)]
                return torch.stack(made) if draws > 1 else made[0].expand(f, -1).contiguous()

            return forge_all

        return Peer(peer.library, make, **facts)

    def optimal(name: str, rule: str, told: int, **options: Any) -> list[Peer]:
        def make() -> Callable:
            defence = _load("byzfl", rule)(told)
            return _load("byzfl", f"Optimal_{name}")(defence, [], f, evals=20, **options)

        return [rows(Peer("byzfl", make), differs="another search of 20 trials")]

    sample = ((n - f) / (n - f - 1)) ** 0.5  # ByzPy's and krum's deviations divide by the count
    z = NormalDist().inv_cdf(1 - max(1, n // 2 + 1 - f) / n)
    fixed_z = {"differs": "the paper's z, added", "equals": Case(f"alie:z={-z / sample}", n, f)}
    draws = {"differs": "other random draws"}
    against_krum = {"aggregator": "aggregators.krum.Krum", "n": n, "f": f, "coordinate": 0}
    return {
        # It bisects gamma to 0.001, and we stop 0.1% short of the edge.
        "norm": [
            _krum("attacks.small_perturbation.SmallPerturbationAttack", **against_krum)._replace(
                tolerance=3e-3
            )
        ],
        "alie": [
            rows(_byzfl("ALittleIsEnough", -1.5)),
            rows(_byzpy("attacks.LittleAttack", f), **fixed_z),
            _krum("attacks.alie.ALIEAttack", f=f, z=1.5 * sample),
        ],
        "ipm": [
            rows(_byzfl("InnerProductManipulation", 2.0)),
            rows(_byzpy("attacks.EmpireAttack", -2.0)),
            _krum("attacks.sign_flip.SignFlipAttack", f=f, scale=2.0),
        ],
        "optimal_alie@krum": optimal("ALittleIsEnough", "Krum", f + 1, delta=-10.0),
        "optimal_alie@trimmed_mean": optimal("ALittleIsEnough", "TrMean", f, delta=-10.0),
        "optimal_ipm@krum": optimal("InnerProductManipulation", "Krum", f + 1),
        "mimic:target=0": [rows(_byzfl("Mimic")), rows(_byzpy("attacks.MimicAttack"))],
        "sign_flip": [rows(_byzfl("SignFlipping")), _krum("attacks.sign_flip.SignFlipAttack", f=f)],
        "gaussian": [
            rows(_byzfl("Gaussian"), f, **draws),
            rows(_byzpy("attacks.GaussianAttack"), f, **draws),
            _krum("attacks.gaussian.GaussianAttack", f=f, std=1.0)._replace(**draws),
        ],
        "inf": [rows(_byzfl("Inf")), rows(_byzpy("attacks.InfAttack"))],
    }
