"""The docs' examples run, and their links lead somewhere."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def script_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def run_page(page, folder, *launcher, flags=()):
    (folder / "example.py").write_text(script_of(page))
    command = [sys.executable, *launcher, "example.py", *flags]
    settings = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if script_of(p) and p.stem != "guarding"], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path):
    run_page(page, tmp_path)


def test_one_line_saves_a_resnet_from_a_faulty_rank(tmp_path):
    page = ROOT / "docs/guarding.md"
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=4"
    assert "loss nan" in run_page(page, tmp_path, *torchrun, flags=["--plain"])
    loss = re.search(r"loss (\S+) suspects \[2\]", run_page(page, tmp_path, *torchrun))
    assert float(loss[1]) < 1  # chance is 2.3


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize(
    "path",
    [p for p in sorted(ROOT.glob("ddp_byz/**/*.py")) if ">>>" in p.read_text()],
    ids=lambda p: p.stem,
)
def test_examples_in_docstrings_give_what_they_show(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed
