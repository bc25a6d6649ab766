"""Rules know their layers, the model, and whose each row is."""

import numpy as np
import pytest
import torch

from ddp_byz import Attack, InputError, Rule, aggregate, make_attack, make_rule
from tests.rules.contract import sample

LAYERS = {"conv": 20, "bias": 1, "head": 46}
SEEN = []


class Spy(Rule):
    uses_f = False

    def aggregate(self, updates, f):
        SEEN.append((updates.workers, dict(updates.layers), self.context.model))
        return updates.mean()


class Trier(Attack):
    searches_rule = True

    def forge(self, honest, f):
        return self.rule.trial(honest.mean().repeat(f).stack(honest))


@pytest.mark.parametrize("spec", ["krum", "nnm+centered_clipping", "foolsgold", "dnc"])
def test_layerwise_is_a_rule_for_each_layer(spec, device):
    whole, each = make_rule(f"layerwise+{spec}", 2), [make_rule(spec, 2) for _ in LAYERS]
    for step in range(3):
        x = torch.tensor(sample(11, 67, step), device=device)
        x[3, 20] = torch.nan  # it spoils one layer alone
        parts = x.split(list(LAYERS.values()), dim=1)
        right = torch.cat([rule(part) for rule, part in zip(each, parts, strict=True)])
        torch.testing.assert_close(whole(x, layers=LAYERS), right)
        state, whole = whole.state_dict(), make_rule(f"layerwise+{spec}", 2)
        whole.load_state_dict(state)


def test_layers_must_add_up():
    with pytest.raises(InputError, match="add up to 67"):
        aggregate(sample(5, 67), "median", layers={"a": 60})


def test_a_rule_is_told_the_layers_and_the_model():
    aggregate(sample(5, 67), f"{__name__}.Spy", layers=LAYERS, model=np.arange(67.0))
    _, layers, model = SEEN[-1]
    assert layers == {"conv": range(20), "bias": range(20, 21), "head": range(21, 67)}
    assert model.tolist() == list(range(67))


def test_state_follows_a_mappings_ids_in_any_order():
    steady, shuffled, generator = (
        make_rule("foolsgold"),
        make_rule("foolsgold"),
        np.random.default_rng(0),
    )
    for step in range(4):
        x = sample(7, 67, step)
        rows = {f"client {i}": x[i] for i in generator.permutation(7)}
        np.testing.assert_allclose(shuffled(rows), steady(x), atol=1e-12)


def test_an_attacks_trial_has_the_steps_own_ids_and_order():
    make_attack(f"{__name__}.Trier", 2, f"{__name__}.Spy")(sample(5, 67))
    assert SEEN[-1][0].tolist() == list(range(7))
