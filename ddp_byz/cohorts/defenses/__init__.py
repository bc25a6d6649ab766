"""Defences decide, from a detector's findings, which cohorts to drop and whom to remove."""

from ddp_byz.cohorts.defenses.base import Defense, NoDefense, Population
from ddp_byz.cohorts.defenses.belief import Belief
from ddp_byz.cohorts.defenses.thesis import Bayesian, Scoring
from ddp_byz.cohorts.shuffle import CohortSizes
from ddp_byz.common import specs
from ddp_byz.errors import InputError

DEFENSES: specs.Table = {
    "belief": Belief,
    "scoring": Scoring,
    "bayesian": Bayesian,
    "drop": Defense,
    "none": NoDefense,
}


def make_defense(spec: str, clients: int, expected_attackers: int, sizes: CohortSizes) -> Defense:
    build = specs.resolve(spec, DEFENSES, "defense", given=["population"])
    if not (isinstance(build.func, type) and issubclass(build.func, Defense)):
        raise InputError(f"The defense {spec} must be a subclass of ddp_byz.cohorts.Defense.")
    return build(Population(clients, expected_attackers, sizes))
