"""The manual's tables list what the package has."""

import re
from pathlib import Path

import pytest

from ddp_byz.attacks import ATTACKS
from ddp_byz.common import specs
from ddp_byz.rules import PRE_AGGREGATORS, RULES

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "heading", "table"),
    [
        ("rules.md", "The rules", RULES),
        ("rules.md", "Pre-aggregators", PRE_AGGREGATORS),
        ("attacks.md", "Attacks that", ATTACKS),
    ],
)
def test_every_entry_is_listed_with_its_keys_and_defaults(page, heading, table):
    sections = (DOCS / page).read_text(encoding="utf-8").split("\n## ")
    text = "".join(section for section in sections if section.startswith(heading))
    assert sorted(re.findall(r"^\| `(\S+)` \|", text, re.MULTILINE)) == sorted(
        specs.describe(table)
    )
