"""The rule, the attack and the defence that a config names, checked against its numbers."""

from typing import NamedTuple

from ddp_byz.attacks import Adversary, make_attack
from ddp_byz.cohorts import CohortSizes, Defense, make_defense
from ddp_byz.config.schema import Config
from ddp_byz.errors import InputError
from ddp_byz.rules import Pipeline, make_rule


class Players(NamedTuple):
    rule: Pipeline
    adversary: Adversary | None
    defense: Defense | None  # in hierarchical mode


def choose_players(config: Config) -> Players:
    rule = known_rule = make_rule(config.gar, config.f, seed=config.seed)
    make_attack(config.attack, 0, rule)  # a misspelt attack is named before any broken bound
    defense = None
    if config.mode == "flat":
        rule.check(config.workers)
    else:
        if config.exchange != "root":
            raise InputError("In hierarchical mode the edges are the exchange: drop --exchange.")
        sizes = CohortSizes.parse(config.cohort_size, config.workers)
        rule.check(max(1, round(config.cohort_fraction * (config.workers // sizes.high))), f=0)
        defense = make_defense(config.defense, config.workers, config.f, sizes)
        # Attackers do not know the cohorts, so they search against the rule on single clients.
        known_rule = make_rule(config.gar, rule.largest_f(config.workers), seed=config.seed)
    adversary = make_attack(config.attack, config.attackers, known_rule, seed=config.seed)
    adversary.attack.check(config.workers, config.attackers)
    return Players(rule, adversary if config.attackers else None, defense)
