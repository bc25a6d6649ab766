"""A run's folder, through faults."""

import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ddp_byz import InputError
from ddp_byz.config.flags import parse_arguments
from ddp_byz.errors import Stopped
from ddp_byz.runs.folder import RunFolder
from ddp_byz.runs.loop import Run
from ddp_byz.train import main
from tests.training import toys
from tests.training.toys import COHORTS, metrics_in, model_in, train, train_on_ranks

STATEFUL = {
    "flat": {"gar": "bucketing+centered_clipping:tau=1", "attack": "mimic:warmup=7", "byzantine": 2}
    | {"momentum": 0.9, "model": f"{toys.__name__}.normed:dropout=0.3", "schedule": "cosine"},
    "histories": {"gar": "foolsgold", "attack": "noise"},
    "cohorts": COHORTS | {"attack": "sign_flip:start=3", "momentum": 0.5},
}


class Killed(BaseException):
    pass


def crash(out, monkeypatch, method="_record", call=8, **settings):
    """End a run with no chance to tidy up, at the given call of one of its methods."""
    original, calls = getattr(Run, method), iter(range(1, 99))

    def failing(*arguments, **options):
        if next(calls) == call:
            raise Killed
        return original(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Run, method, failing)
        train(out, checkpoint_every=5, **settings)
    with (out / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 99, "lo')


def assert_same_run(folder, other):
    assert torch.equal(model_in(folder), model_in(other))
    assert metrics_in(folder) == metrics_in(other)
    summaries = [json.loads((f / "summary.json").read_text()) for f in (folder, other)]
    for key in summaries[0].keys() - {"seconds_per_step", "phase_seconds", "hardware"}:
        assert summaries[0][key] == summaries[1][key]


@pytest.mark.parametrize(
    "moment", [("_record", 2), ("_record", 8), ("_save", 2), ("_summarise", 1)]
)
@pytest.mark.parametrize("case", STATEFUL)
def test_a_resumed_run_is_the_run_that_would_have_been(case, moment, tmp_path, monkeypatch):
    train(tmp_path / "whole", **STATEFUL[case])
    crash(tmp_path / "cut", monkeypatch, *moment, **STATEFUL[case])
    train(tmp_path / "cut", resume=True, **STATEFUL[case])
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    events = EventAccumulator(str(tmp_path / "cut")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 13))


@pytest.mark.parametrize("case", STATEFUL)
def test_a_run_moves_between_numbers_of_ranks(four_ranks, case, tmp_path):
    settings = STATEFUL[case] | {"schedule": "constant", "eval_every": 4}
    train(tmp_path / "whole", **settings)
    four_ranks(train_on_ranks, 4, tmp_path / "moved", steps=4, **settings)
    four_ranks(train_on_ranks, 3, tmp_path / "moved", resume=True, steps=8, **settings)
    train(tmp_path / "moved", resume=True, **settings)
    assert torch.equal(model_in(tmp_path / "moved"), model_in(tmp_path / "whole"))
    assert [line["step"] for line in metrics_in(tmp_path / "moved")] == list(range(1, 13))


def test_sharded_state_is_saved_whole(four_ranks, tmp_path):
    train(tmp_path / "whole", **STATEFUL["histories"])
    for size, steps in [(4, 4), (3, 8)]:
        settings = STATEFUL["histories"] | {"exchange": "sharded", "steps": steps}
        four_ranks(train_on_ranks, size, tmp_path / "moved", resume=True, **settings)
    train(tmp_path / "moved", resume=True, **STATEFUL["histories"])
    torch.testing.assert_close(model_in(tmp_path / "moved"), model_in(tmp_path / "whole"))


@pytest.mark.parametrize("exchange", ["root", "sharded"])
def test_a_corruption_resumes_with_the_state_of_each_rank(four_ranks, exchange, tmp_path):
    settings = {"attack": f"{toys.__name__}.Stale", "exchange": exchange}
    train(tmp_path / "whole", **settings)
    four_ranks(train_on_ranks, 4, tmp_path / "cut", steps=4, **settings)
    with pytest.raises(InputError, match="as many ranks as before: 4"):
        train(tmp_path / "cut", resume=True, **settings)
    four_ranks(train_on_ranks, 4, tmp_path / "cut", resume=True, **settings)
    assert torch.equal(model_in(tmp_path / "cut"), model_in(tmp_path / "whole"))


def test_resume_alone_goes_on_from_a_kill_during_calibration(tmp_path, monkeypatch):
    def killed(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("ddp_byz.runs.loop.calibrate", killed)
        train(tmp_path, **COHORTS)
    assert parse_arguments(["--resume", "--out", str(tmp_path)]).config == toys.config(**COHORTS)


def test_a_refused_calibration_leaves_the_folder_free(tmp_path):
    with pytest.raises(InputError, match="Cannot read the calibration"):
        train(tmp_path, detector="vae:calibration=missing.pt", **COHORTS)
    assert train(tmp_path)["steps"] == 12


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_and_stops(name, tmp_path, monkeypatch):
    gar, handler = f"{toys.__name__}.Interrupted", signal.getsignal(signal.Signals[name])
    train(tmp_path / "whole", gar=gar)
    monkeypatch.setenv("FAULT", f"{name} {tmp_path / 'sent'}")
    with pytest.raises(Stopped, match="Saved after step 8"):
        train(tmp_path / "cut", gar=gar)
    assert signal.getsignal(signal.Signals[name]) is handler
    main(["--resume", "--out", str(tmp_path / "cut")])
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    settings = {"model": "mlp:hidden=2000", "eval_every": 4}
    train(tmp_path, steps=4, **settings)
    before, limits = model_in(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write .*checkpoint\.pt: File too large"):
            train(tmp_path, resume=True, **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(model_in(tmp_path), before) and not list(tmp_path.glob("*.partial"))
    assert train(tmp_path, resume=True, **settings)["steps"] == len(metrics_in(tmp_path)) == 12


def test_a_folder_that_holds_a_run_is_never_overwritten(tmp_path):
    summary = train(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="already holds a run"):
        train(tmp_path)
    with pytest.raises(InputError, match=r"--lr was 0\.001 and is now 0\.5"):
        train(tmp_path, resume=True, lr=0.5)
    with pytest.raises(InputError, match="is at step 12"):
        train(tmp_path, resume=True, steps=5)
    assert train(tmp_path, resume=True) == summary
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_two_live_jobs_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "the-same-second")
    first, second = (RunFolder.claim(None, toys.config(), False, None) for _ in range(2))
    assert first.path != second.path
    with pytest.raises(InputError, match="A live job is using"):
        train(first.path, resume=True)


class Payload:
    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.parametrize("damage", ["cut", "pickle", "future"])
def test_a_bad_checkpoint_is_named_and_never_executed(damage, tmp_path, monkeypatch):
    crash(tmp_path, monkeypatch)
    path, payload = tmp_path / "checkpoint.pt", Payload()
    payload.marker = tmp_path / "executed"
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:1000])
    else:
        torch.save({"format_version": payload if damage == "pickle" else 2}, path)
    with pytest.raises(InputError, match=r"checkpoint\.pt (is damaged|has format version 2)"):
        train(tmp_path, resume=True)
    assert not payload.marker.exists()


@pytest.mark.parametrize(
    "settings", [{"gar": "mean"}, {"gar": "krum", "tolerate": 3}, COHORTS | {"defense": "none"}]
)
def test_a_diverged_run_says_so_in_valid_json(settings, tmp_path):
    summary = train(tmp_path, attack="nan:start=4", **settings)
    assert summary == json.loads((tmp_path / "summary.json").read_text(), parse_constant=int)
    assert (summary["status"], summary["steps"], summary["accuracy"]) == ("diverged", 5, 0)
    assert len(metrics_in(tmp_path)) == 5


def test_the_saved_config_repeats_the_run_and_tensorboard_shows_it(tmp_path, capsys):
    train(tmp_path / "first", gar="krum", attack="seesaw")
    main(["--config", str(tmp_path / "first/config.yaml"), "--out", str(tmp_path / "[b]again")])
    assert_same_run(tmp_path / "[b]again", tmp_path / "first")
    assert "[b]again" in capsys.readouterr().out
    tags = EventAccumulator(str(tmp_path / "first")).Reload().Tags()
    shown = {
        "loss",
        "accuracy",
        "byzantine_weight",
        "weights/10",
        "angle",
        "distance",
        "seconds/rule",
    }
    assert shown <= set(tags["scalars"]) and tags["tensors"] == ["settings"]


@pytest.mark.parametrize("name", ["flat", "hierarchical"])
def test_a_folder_of_format_1_opens_and_resumes(name, tmp_path):
    """These folders were written by the first release. Never write them again."""
    folder = shutil.copytree(Path(toys.__file__).with_name("format_1") / name, tmp_path / name)
    before, old = metrics_in(folder), json.loads((folder / "summary.json").read_text())
    main(["--resume", "--out", str(folder), "--steps", "12"])
    summary, after = json.loads((folder / "summary.json").read_text()), metrics_in(folder)
    expected = json.loads((folder / "at_step_12.json").read_text())
    assert after[: old["steps"]] == before and len(after) == 12
    assert summary["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert summary.get("attackers_removed") == expected.get("attackers_removed")


def test_a_runs_calibration_serves_another_run_but_not_another_model(tmp_path):
    settings = COHORTS | {"attack": "sign_flip"}
    train(tmp_path / "first", **settings)
    settings["detector"] = f"vae:calibration={tmp_path / 'first/calibration.pt'}"
    train(tmp_path / "second", **settings)
    assert_same_run(tmp_path / "second", tmp_path / "first")
    with pytest.raises(InputError, match="made for another --model"):
        train(tmp_path / "third", model="mlp", **settings)
