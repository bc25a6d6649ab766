"""What version 0.1.1 stored keeps the meaning that it had."""

import json
import shutil
from pathlib import Path

import pytest

from ddp_byz.config.files import dump_config, read_settings
from ddp_byz.config.flags import parse_arguments
from ddp_byz.errors import InputError
from ddp_byz.train import main

STORED = Path(__file__).parents[1] / "training" / "format_1" / "default_radius"


def gar_of(path):
    return parse_arguments(["--config", str(path)]).config.gar


def test_only_a_stored_file_keeps_the_earlier_default(tmp_path):
    assert gar_of(STORED / "config.yaml") == "centered_clipping:tau=10.0"
    path = tmp_path / "config.yaml"
    path.write_text("gar: centered_clipping")
    assert gar_of(path) == "centered_clipping"
    path.write_text(dump_config(parse_arguments(["--config", str(path)]).config))
    assert gar_of(path) == "centered_clipping"
    path.write_text("format_version: 3\nnovelty: 1")
    with pytest.raises(InputError, match="format version 3: upgrade"):
        read_settings(path)


def test_the_first_command_resumes_an_old_run_again_and_again(tmp_path, capsys):
    folder = shutil.copytree(STORED, tmp_path / "run")
    line = ["--resume", "--out", str(folder), "--gar"]
    for steps in ("8", "10", "12"):
        main([*line, "centered_clipping", "--steps", steps])
    summary, expected = (
        json.loads((folder / name).read_text()) for name in ("summary.json", "at_step_12.json")
    )
    assert summary["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert gar_of(folder / "config.yaml") == "centered_clipping:tau=10.0"
    with pytest.raises(SystemExit):
        main([*line, "centered_clipping:tau=3", "--steps", "14"])
    assert "--gar was centered_clipping:tau=10.0" in capsys.readouterr().err
