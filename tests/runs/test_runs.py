"""A run's folder, through faults."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ddp_byz import InputError
from ddp_byz.config.flags import parse_arguments
from ddp_byz.errors import Stopped
from ddp_byz.runs.folder import claim_folder
from ddp_byz.runs.loop import run
from ddp_byz.train import main
from tests.runs.faults import MODEL, SCHEDULE, Killed, Overflowing, fault
from tests.training import toys
from tests.training.toys import COHORTS, metrics_in, model_in, train, train_on_ranks

FORMAT_1 = Path(toys.__file__).with_name("format_1")
STATEFUL = {
    "flat": {"gar": "bucketing+centered_clipping:tau=1", "attack": "mimic:warmup=7", "byzantine": 2}
    | {"momentum": 0.9, "model": f"{toys.__name__}.normed:dropout=0.3"},
    "histories": {"gar": "foolsgold", "attack": "noise"},
    "cohorts": COHORTS | {"attack": "sign_flip:start=3", "momentum": 0.5},
}


def crash(out, step=8, **settings):
    """End a run at a step, with checkpoints at 5 and 10, as if killed while writing its files."""
    with mock.patch.dict(os.environ, fault("crash", out, step)), pytest.raises(Killed):
        train(out, checkpoint_every=5, schedule=SCHEDULE, **settings)
    with (out / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 99, "lo')
    (out / "checkpoint.pt.0123abcd.partial").write_bytes(b"PK")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def assert_same_run(folder, other):
    assert torch.equal(model_in(folder), model_in(other))
    assert metrics_in(folder) == metrics_in(other)
    summaries = [json.loads((f / "summary.json").read_text()) for f in (folder, other)]
    for key in summaries[0].keys() - {"seconds_per_step", "phase_seconds", "hardware"}:
        assert summaries[0][key] == summaries[1][key]


@pytest.mark.parametrize("step", [2, 8, 11, "before the summary"])
@pytest.mark.parametrize("case", STATEFUL)
def test_a_resumed_run_is_the_run_that_would_have_been(case, step, tmp_path):
    train(tmp_path / "whole", schedule=SCHEDULE, **STATEFUL[case])
    if isinstance(step, int):
        crash(tmp_path / "cut", step, **STATEFUL[case])
    else:
        shutil.copytree(tmp_path / "whole", tmp_path / "cut", ignore=lambda *_: ["summary.json"])
    train(tmp_path / "cut", resume=True, schedule=SCHEDULE, **STATEFUL[case])
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert not list((tmp_path / "cut").glob("*.partial"))
    events = EventAccumulator(str(tmp_path / "cut")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 13))


@pytest.mark.parametrize("case", STATEFUL)
def test_a_run_moves_between_numbers_of_ranks(four_ranks, case, tmp_path):
    settings = STATEFUL[case] | {"eval_every": 4}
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


def test_resume_alone_goes_on_from_a_kill_during_calibration(tmp_path):
    settings = COHORTS | {"model": MODEL}
    with mock.patch.dict(os.environ, fault("crash", tmp_path, "training")), pytest.raises(Killed):
        train(tmp_path, **settings)
    assert not (tmp_path / "calibration.pt").exists()
    assert parse_arguments(["--resume", "--out", str(tmp_path)]).config == toys.config(**settings)


def test_a_refused_calibration_leaves_the_folder_free(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read missing\.pt"):
        train(tmp_path, detector="vae:calibration=missing.pt", **COHORTS)
    assert train(tmp_path)["steps"] == 12


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_saves_and_stops(name, tmp_path):
    train(tmp_path / "whole", schedule=SCHEDULE)
    before = signal.signal(signal.Signals[name], handler := lambda *_: None)
    with mock.patch.dict(os.environ, fault(name, tmp_path)), pytest.raises(Stopped, match="step 8"):
        train(tmp_path / "cut", schedule=SCHEDULE)
    assert signal.signal(signal.Signals[name], before) is handler
    main(["--resume", "--out", str(tmp_path / "cut")])
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_run_under_nohup_outlives_its_terminal(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with mock.patch.dict(os.environ, fault("SIGHUP", tmp_path)):
        assert train(tmp_path, schedule=SCHEDULE)["steps"] == 12
    signal.signal(signal.SIGHUP, before)


@contextmanager
def room_for(size):
    """No file can grow past this size, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("error")  # such as pytest's, of a traceback in a thread
@pytest.mark.parametrize("size", [900, 3000])
def test_a_disk_that_fills_between_checkpoints_gives_one_error(size, tmp_path):
    with room_for(size), pytest.raises(InputError, match=r"Cannot write .*: File too large"):
        train(tmp_path / "cut")
    train(tmp_path / "cut", resume=True)
    train(tmp_path / "whole")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    settings = {"model": "mlp:hidden=2000", "eval_every": 4}
    train(tmp_path, steps=4, **settings)
    before = model_in(tmp_path)
    with room_for(100_000), pytest.raises(InputError, match=r"Cannot write .*checkpoint\.pt: File"):
        train(tmp_path, resume=True, **settings)
    assert torch.equal(model_in(tmp_path), before) and not list(tmp_path.glob("*.partial"))
    assert train(tmp_path, resume=True, **settings)["steps"] == len(metrics_in(tmp_path)) == 12


def test_a_folder_that_holds_a_run_is_never_overwritten(tmp_path):
    summary = train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="already holds a run"):
        train(tmp_path)
    with pytest.raises(InputError, match=r"--lr was 0\.001 and is now 0\.5"):
        train(tmp_path, resume=True, lr=0.5)
    with pytest.raises(InputError, match="is at step 12"):
        train(tmp_path, resume=True, steps=5)
    assert train(tmp_path, resume=True) == summary
    assert before == contents(tmp_path)


def test_other_programs_files_in_the_folder_are_left_alone(tmp_path):
    for name in ("events.out.tfevents.1700000000.laptop", "film.partial"):
        (tmp_path / name).write_text("theirs")
    theirs = contents(tmp_path)
    train(tmp_path, steps=4)
    train(tmp_path, resume=True)
    assert theirs.items() <= contents(tmp_path).items()


def test_two_live_jobs_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "the-same-second")
    arguments = None, toys.config(), False
    with claim_folder(*arguments) as first, claim_folder(*arguments) as second:
        assert first != second
        with pytest.raises(InputError, match="A live job is using"):
            train(first, resume=True)


class Payload:
    def __reduce__(self):
        return Path.touch, (self.marker,)


def zeroed(data, start):
    return (data[:start] + bytes(4096) + data[start + 4096 :])[: len(data)]


def first_lines(data, count):
    return b"".join(data.splitlines(keepends=True)[:count])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.pt", lambda data: zeroed(data, len(data) // 2)),
        ("checkpoint.pt", lambda data: data[:1000]),
        ("checkpoint.pt", lambda data: b""),
        ("summary.json", lambda data: data[:100]),
        ("summary.json", lambda data: b""),
        ("summary.json", lambda data: b'{"format_version": 1}'),
        ("config.yaml", lambda data: zeroed(data, 100)),
        ("config.yaml", lambda data: data[: data.index(b"seed:")]),
        ("config.yaml", lambda data: data.replace(b"seed: 3", b"seed: 4")),
        ("config.yaml", lambda data: b""),
        ("config.yaml", None),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_changed(name, damage, tmp_path, capsys):
    train(tmp_path, model="mlp", seed=3, steps=4)
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["--resume", "--out", str(tmp_path), "--steps", "12"])
    assert str(path) in capsys.readouterr().err and contents(tmp_path) == before


def test_a_cut_config_is_noticed_in_a_folder_of_format_1(tmp_path, capsys):
    folder = shutil.copytree(FORMAT_1 / "flat", tmp_path / "flat")
    config = (folder / "config.yaml").read_text()
    (folder / "config.yaml").write_text(config[: config.index("momentum:")])
    with pytest.raises(SystemExit, match="2"):
        main(["--resume", "--out", str(folder), "--steps", "12"])
    assert "config.yaml was cut short" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "report", "steps_kept"),
    [
        (lambda data: data[:-20], "is damaged", [1, 2, 3]),
        (lambda data: first_lines(data, 2), "is damaged", [1, 2]),
        (lambda data: data.replace(b'{"step": 2,', bytes(11)), "is damaged", [1, 3, 4]),
        (lambda data: b"", "is empty", []),
        (None, "is missing", []),
    ],
)
def test_damaged_metrics_are_reported_and_kept(damage, report, steps_kept, tmp_path, capsys):
    train(tmp_path / "whole")
    train(tmp_path, steps=4)
    path = tmp_path / "metrics.jsonl"
    left = damage(path.read_bytes()) if damage else b""
    path.write_bytes(left) if damage else path.unlink()
    main(["--resume", "--out", str(tmp_path), "--steps", "12"])
    assert f"{path} {report}" in capsys.readouterr().err
    assert [line["step"] for line in metrics_in(tmp_path)] == [*steps_kept, *range(5, 13)]
    assert b"".join(copy.read_bytes() for copy in tmp_path.glob("*.damaged")) == left
    assert torch.equal(model_in(tmp_path), model_in(tmp_path / "whole"))


@pytest.mark.parametrize("kind", ["pickle", "future", "weights alone"])
def test_a_foreign_checkpoint_is_named_and_never_executed(kind, tmp_path):
    train(tmp_path, steps=4)
    payload = Payload()
    payload.marker = tmp_path / "executed"
    foreign, message = {
        "pickle": ({"format_version": payload}, "is damaged"),
        "future": ({"format_version": 99}, "has format version 99"),
        "weights alone": ({"weight": torch.ones(3)}, "is not the checkpoint of a run"),
    }[kind]
    torch.save(foreign, tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match=rf"checkpoint\.pt {message}"):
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


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"log_every": 25}),
        (1, {"log_every": 1}),
        (1, {"log_every": 25, "checkpoint_every": 20, "momentum": 0.9}),
        (1, COHORTS | {"log_every": 25, "defense": "none"}),
        (3, {"log_every": 25, "checkpoint_every": 7}),
    ],
)
def test_a_diverged_run_keeps_its_last_finite_state(four_ranks, ranks, settings, tmp_path):
    settings = settings | {"attack": "nan:start=30", "eval_every": 50}
    train(tmp_path / "finite", steps=30, **settings)
    if ranks == 1:
        main(toys.flags(out=tmp_path, steps=60, **settings))
    else:
        four_ranks(train_on_ranks, ranks, tmp_path, steps=60, **settings)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("diverged", 31)
    assert torch.equal(model_in(tmp_path), model_in(tmp_path / "finite"))
    every = settings["log_every"]
    assert [line["step"] for line in metrics_in(tmp_path)] == [*range(every, 31, every), 31]


def test_a_run_that_diverges_at_once_keeps_its_initial_weights(tmp_path):
    assert train(tmp_path, attack="nan", log_every=25, eval_every=25)["steps"] == 1
    assert model_in(tmp_path).isfinite().all()
    (tmp_path / "summary.json").unlink()
    assert train(tmp_path, resume=True, attack="nan")["status"] == "diverged"


def test_a_caller_who_wants_no_checkpoint_is_spared_the_replay(tmp_path):
    config = toys.config(attack="nan:start=4", log_every=10, eval_every=10)
    summary = run(config, tmp_path, quiet=True, keep_last_finite=False)
    assert (summary["status"], summary["steps"]) == ("diverged", 10)
    assert not (tmp_path / "checkpoint.pt").exists()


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
    assert shown <= set(tags["scalars"]) and tags["tensors"] == ["settings/text_summary"]


@pytest.mark.parametrize("name", ["flat", "hierarchical", "default_radius", "removed", "scoring"])
def test_a_folder_of_format_1_opens_and_resumes(name, tmp_path):
    """These folders were written by the first release. Never write them again."""
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    before, old = metrics_in(folder), json.loads((folder / "summary.json").read_text())
    main(["--resume", "--out", str(folder), "--steps", "12"])
    summary, after = json.loads((folder / "summary.json").read_text()), metrics_in(folder)
    expected = json.loads((folder / "at_step_12.json").read_text())
    assert after[: old["steps"]] == before and len(after) == 12
    assert summary["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert summary.get("attackers_removed") == expected.get("attackers_removed")
    assert all(removal in summary["removals"] for removal in old.get("removals", []))


def test_a_runs_calibration_serves_another_run_but_not_another_model(tmp_path):
    settings = COHORTS | {"attack": "sign_flip"}
    train(tmp_path / "first", **settings)
    settings["detector"] = f"vae:calibration={tmp_path / 'first/calibration.pt'}"
    train(tmp_path / "second", **settings)
    assert_same_run(tmp_path / "second", tmp_path / "first")
    with pytest.raises(InputError, match="made for another --model"):
        train(tmp_path / "third", model="mlp", **settings)


def test_a_batch_whose_loss_overflows_does_not_fail_a_sound_model(tmp_path):
    settings = {"model": f"{Overflowing.__module__}.Overflowing", "gar": "median", "lr": 0.05}
    summary = train(tmp_path / "watched", **settings)
    assert None in [line["loss"] for line in metrics_in(tmp_path / "watched")]
    assert summary["status"] == "finished" and summary["accuracy"] > 0.9
    unwatched = train(tmp_path / "unwatched", log_every=12, eval_every=12, **settings)
    assert unwatched["accuracy"] == summary["accuracy"]


def test_resume_says_when_there_is_nothing_to_go_on_from(tmp_path, capsys):
    main([*toys.flags(out=tmp_path), "--resume"])
    assert "has no checkpoint, so the run starts" in capsys.readouterr().out


def blobs_of(data_dir):
    return toys.blobs(600 if data_dir.name != "other" else 604)


def refusal(out, settings, on_rank_2):
    """What each rank is told when rank 2 is given other settings than the rest."""
    try:
        train_on_ranks(4, out, **settings | (on_rank_2 if dist.get_rank() == 2 else {}))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(
    ("on_rank_2", "message"),
    [
        ({"lr": 0.5}, "differ in --lr: 0.001 and 0.5"),
        ({"checkpoint_every": 5}, "differ in --checkpoint-every"),
        ({"data_dir": "other"}, "differ in the digest of their data"),
        ({"data_dir": "a copy", "timeout": 9}, None),
    ],
)
def test_ranks_must_have_the_same_settings_and_data(four_ranks, on_rank_2, message, tmp_path):
    settings = {"dataset": f"{__name__}.blobs_of"}
    (told,) = set(four_ranks(refusal, tmp_path / "run", settings, on_rank_2))
    assert message in told if message else told is None
    assert (tmp_path / "run").exists() == (message is None)


def test_the_attackers_share_that_is_shown_is_their_mean_pull(tmp_path, capsys):
    """Clipping gives their long rows almost no weight, and yet most of the pull."""
    main(toys.flags(out=tmp_path, gar="centered_clipping:tau=10", attack="sign_flip:scale=1000"))
    summary = json.loads((tmp_path / "summary.json").read_text())
    pulls = [line["byzantine_pull"] for line in metrics_in(tmp_path)]
    assert summary["byzantine_pull"] == pytest.approx(sum(pulls) / 12)
    assert summary["byzantine_weight"] < 0.02 and summary["byzantine_pull"] > 0.5
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "attackers' share" in line)
    assert line.endswith(f"{summary['byzantine_pull']:.2%}")


def test_a_finished_run_of_format_1_shows_no_weight_in_place_of_its_pull(tmp_path, capsys):
    folder = shutil.copytree(FORMAT_1 / "flat", tmp_path / "flat")
    main(["--resume", "--out", str(folder)])
    shown = capsys.readouterr().out
    assert "Finished after 6 steps" in shown and "attackers' share" not in shown
    assert contents(folder) == contents(FORMAT_1 / "flat")
