import dataclasses
import sys

import pytest

from ddp_byz.config.identity import BASELINE, Digests, identity
from ddp_byz.config.schema import Config


def test_every_decisive_setting_has_a_baseline():
    """Without one, a later change of its default would give new runs the names of old ones."""
    assert BASELINE.keys() == Config().decisive().keys()


def test_a_new_setting_changes_no_identity_and_a_new_default_does():
    later = dataclasses.make_dataclass(
        "Later", [("patience", int, 3)], bases=(Config,), frozen=True, kw_only=True
    )
    assert identity(later(gar="krum", device="cpu")) == {"gar": "krum"}
    assert identity(later(patience=4)) == {"patience": 4}
    later = dataclasses.make_dataclass(
        "Later", [("lr", float, 0.5)], bases=(Config,), frozen=True, kw_only=True
    )
    assert identity(later()) == {"lr": 0.5}
    assert identity(later(lr=0.001)) == {}


@pytest.fixture
def modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_rules").mkdir()
    yield tmp_path / "own_rules"
    for name in [name for name in sys.modules if name.startswith("own_rules")]:
        del sys.modules[name]


def test_digests_follow_a_users_code_and_what_it_imports(modules):
    config = Config.of(gar="nnm+own_rules.first.Mine", optimizer="torch.optim.NAdam")
    source = "import torch\nfrom .limits import TAU\nclass Mine: pass\n"
    (modules / "first.py").write_text(source)
    (modules / "limits.py").write_text("TAU = 1")
    before = Digests().of_code(config)
    assert list(before) == ["gar"]
    (modules / "first.py").write_text(f"# a comment\n\n{source}", newline="\r\n")
    (modules / "unused.py").write_text("X = 1")
    assert Digests().of_code(config) == before
    (modules / "limits.py").write_text("TAU = 2")
    assert Digests().of_code(config) != before
