import copy
import gc
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from ddp_byz import InputError
from ddp_byz.attacks import ATTACKS
from ddp_byz.rules import RULES
from ddp_byz.training.calibration import calibrate
from tests.training import toys
from tests.training.toys import COHORTS, model_in, train, train_on_ranks, trainer

NORMED, BRANCHING, CENTRED, CHECKPOINTED = (
    f"{toys.__name__}.{name}" for name in ("normed", "Branching", "Centred", "Checkpointed")
)


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("gar", RULES)
def test_every_rule_meets_every_attack(gar, device_name):
    for attack in ATTACKS:
        made = trainer(gar=gar, attack=attack, byzantine=2, device=device_name)
        before = made.task.weights.clone()
        for step in range(3):
            made.step(step, logged=True)
        ruined = gar == "mean" and attack in ("nan", "inf", "bit_flip")
        assert ruined or (made.is_finite() and not made.task.weights.equal(before)), attack


@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_runs_in_cohorts(attack):
    settings = COHORTS | {
        "defense": "none",
        "gar": "median",
        "cohort_fraction": 0.9,
        "byzantine": 1,
    }
    made = trainer(attack=attack, **settings)
    for step in range(3):
        assert made.step(step, logged=True)["honest_removed"] == 0
    assert made.is_finite()


@pytest.mark.parametrize("local_steps", [None, 3])
@pytest.mark.parametrize("model", ["mlp", NORMED, BRANCHING, CENTRED, CHECKPOINTED])
def test_steps_equal_a_plain_loop_over_copies_of_the_model(model, local_steps, device_name):
    settings = {
        "workers": 3,
        "optimizer": "sgd",
        "lr": 0.1,
        "momentum": 0.5,
        "partition": "dirichlet",
    }
    made = trainer(model=model, local_steps=local_steps, device=device_name, **settings)
    task, count, momenta = made.task, local_steps or 1, 0
    for step in range(3):
        rows, buffers, before = [], [], task.weights.clone()
        for worker in range(3):
            own = copy.deepcopy(task.model)
            optimizer = torch.optim.SGD(own.parameters(), lr=0.1)
            for samples in made.data.batches(worker, step * count, count):
                optimizer.zero_grad()
                cross_entropy(
                    own(task.train.inputs[samples]), task.train.labels[samples]
                ).backward()
                optimizer.step()
            rows.append(before - torch.nn.utils.parameters_to_vector(own.parameters()))
            buffers.append(list(own.buffers()))
        momenta = (momenta + torch.stack(rows)) / 2
        made.step(step)
        shares = before.new_tensor(made.data.counts / made.data.counts.sum())
        torch.testing.assert_close(task.weights, before - shares @ momenta)
        for buffer, *own in zip(task.model.buffers(), *buffers, strict=True):
            torch.testing.assert_close(buffer, torch.stack(own).median(dim=0).values)


@pytest.mark.parametrize("local_steps", [None, 2])
def test_batchnorm_is_the_same_for_workers_batched_as_on_a_gpu(local_steps):
    alone, batched = (trainer(model=NORMED, optimizer="sgd", local_steps=local_steps) for _ in "ab")
    batched.workers.gradients.is_batched, batched.workers.gradients.group_size = True, 4
    for made in (alone, batched):
        made.step(0)
    torch.testing.assert_close(batched.task.model.state_dict(), alone.task.model.state_dict())


@pytest.mark.parametrize("attack", ["ipm", "label_flip:probability=0.5"])
def test_work_that_is_captured_as_on_a_gpu_finds_each_steps_batches(attack, monkeypatch):
    """Like a graph, the stand-in replays the first step's work on the first step's tensors."""
    monkeypatch.setattr("ddp_byz.training.workers.captured", lambda work: work)
    plain, replayed = (trainer(model=NORMED, attack=attack, device="cpu") for _ in "ab")
    replayed.workers._captures = True
    for step in range(3):
        plain.step(step), replayed.step(step)
    torch.testing.assert_close(replayed.task.model.state_dict(), plain.task.model.state_dict())


def test_attackers_who_compute_nothing_do_not_hold_statistics_back():
    made = trainer(model=NORMED, attack="ipm", byzantine=6)
    made.step(0)
    honest = made.workers.buffers["1.running_mean"][:5]
    assert made.task.buffers["1.running_mean"].equal(honest.median(dim=0).values) and honest.all()


def test_a_backdoor_that_does_not_fit_the_data_is_refused_before_any_folder(tmp_path):
    with pytest.raises(InputError, match="target must be below 4"):
        train(tmp_path / "run", attack="backdoor:target=4,start=5")
    assert not (tmp_path / "run").exists()


def is_freed():
    made = trainer(group=dist.group.WORLD)
    made.step(0)
    watched = weakref.ref(made.exchange)
    del made
    gc.collect()
    return watched() is None


def test_a_trainer_under_ddp_is_freed(four_ranks):
    assert four_ranks(is_freed) == [True] * 4


def test_dropout_differs_by_step_and_repeats_by_seed(device_name):
    made = trainer(model=f"{NORMED}:dropout=0.5", workers=1, holdout=0.999, device=device_name)
    rows = []
    for step in (0, 1, 0):  # the worker has one sample, so only the masks can differ
        made.decide(step)
        rows.append(made.exchange.rows.clone())
    assert torch.allclose(rows[0], rows[2], atol=1e-6) and not torch.allclose(rows[0], rows[1])


CASES = {
    "seesaw": {"gar": "krum", "attack": "seesaw"},
    "stateful": {"gar": "centered_clipping:tau=1", "attack": "optimal_alie", "momentum": 0.9},
    "sharded": {"gar": "nnm+median", "attack": "mimic", "exchange": "sharded"},
    "batchnorm": {"model": f"{NORMED}:dropout=0.2", "gar": "fltrust", "attack": "backdoor"},
    "dense": {"model": "mlp", "gar": "geometric_median", "attack": "noise", "precision": "bf16"},
    "unused": {"model": BRANCHING, "gar": "median", "attack": "alie", "byzantine": 5},
    "assigned": {"model": CENTRED, "gar": "layerwise+multi_krum", "attack": "bit_flip"},
    "checkpointed": {"model": CHECKPOINTED, "momentum": 0.5},
    "cohort_gradients": COHORTS
    | {"local_steps": None, "attack": "alie", "cohort_fraction": 0.5, "model": NORMED},
    "local": {"local_steps": 2, "gar": "median", "attack": "noise:probability=0.5"},
    "tiny_shares": {"partition": "dirichlet:alpha=0.01", "gar": "faba", "attack": "label_flip"},
    "users_draws": {
        "gar": f"{toys.__name__}.random_row",
        "attack": f"{toys.__name__}.RandomLabels",
    },
    "cohorts": COHORTS | {"attack": "sign_flip"},
    "some_cohorts": COHORTS
    | {"attack": "ipm", "cohort_fraction": 0.5, "model": NORMED, "defense": "none"},
}


@pytest.mark.parametrize("case", CASES)
def test_the_number_of_ranks_does_not_change_a_run(four_ranks, case, tmp_path):
    alone = train(tmp_path / "1", **CASES[case])
    for size in (3, 4):
        summary = four_ranks(train_on_ranks, size, tmp_path / str(size), **CASES[case])[0]
        assert summary["hardware"]["ranks"] == size
        assert torch.equal(model_in(tmp_path / str(size)), model_in(tmp_path / "1"))
        for key in ("accuracy", "loss", "byzantine_weight", "removals"):
            assert summary.get(key) == alone.get(key)


@pytest.mark.parametrize("case", ["seesaw", "sharded", "cohorts"])
def test_four_ranks_share_one_gpu(four_ranks, case, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    train(tmp_path / "1", device="cuda", **CASES[case])
    four_ranks(train_on_ranks, 4, tmp_path / "4", device="cuda", **CASES[case])
    torch.testing.assert_close(
        model_in(tmp_path / "4"), model_in(tmp_path / "1"), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("gar", [name for name in RULES if name != "mean"])
def test_no_rule_silently_acts_as_the_mean(gar):
    made = trainer(gar=gar, attack="gaussian:std=1e6", byzantine=1)
    made.decide(0)
    assert made.exchange.result.norm() < 100 < made.exchange.rows.mean(dim=0).norm()


def test_diagnostics_equal_their_definitions():
    made = trainer(gar="mean", attack="ipm:epsilon=3")
    metrics = made.step(0, logged=True)
    result, honest = made.exchange.result, made.exchange.rows[:7].mean(dim=0)
    assert metrics["angle"] == pytest.approx(180, abs=1)
    assert metrics["distance"] == pytest.approx((result - honest).norm().item(), rel=1e-5)
    assert metrics["byzantine_weight"] == pytest.approx(4 / 11, abs=0.01)
    np.testing.assert_allclose(metrics["weights"], made.data.counts / made.data.counts.sum())
    assert "weights" not in trainer(gar="median").step(0)


def test_the_papers_split_and_length():
    made = trainer(dataset="mnist", batch_size=64, steps=None)
    samples = np.concatenate([*made.data.samples[:11], made.data.holdout])
    assert made.steps == 680 and len(made.data.holdout) == 12_001
    assert np.array_equal(np.sort(samples), np.arange(60_000))
    epoch = made.data.batches(3, 0, 69).ravel()[: len(made.data.samples[3])]
    assert np.array_equal(np.sort(epoch), np.sort(made.data.samples[3]))


def test_a_backdoor_succeeds_when_undefended_and_bf16_learns(tmp_path, device_name):
    settings = {"lr": 0.05, "steps": 60, "precision": "bf16", "device": device_name}
    summary = train(tmp_path, attack="backdoor:target=1", model="mlp", **settings)
    assert summary["backdoor_success"] > 0.9 and summary["accuracy"] > 0.9


@pytest.mark.parametrize("attack", ["sign_flip", "nan"])
@pytest.mark.parametrize("server_share", [0.0, 0.1])
def test_attackers_are_removed_and_their_places_go_to_honest_clients(
    attack, server_share, tmp_path
):
    summary = train(tmp_path, attack=attack, server_share=server_share, **COHORTS)
    assert sorted(removal["client"] for removal in summary["removals"]) == [9, 10, 11]
    assert (summary["attackers_removed"], summary["honest_removed"]) == (3, 0)
    assert summary["last_attacker_round"] == summary["removals"][-1]["round"]
    assert summary["accuracy"] > 0.9
    if not server_share:  # a server that rehearses also drops clean cohorts that would not help
        assert toys.metrics_in(tmp_path)[-1]["flagged"] == 0


def test_a_round_with_every_cohort_flagged_leaves_the_model(tmp_path):
    made = trainer(attack="nan", **COHORTS | {"byzantine": 11, "model": NORMED})
    calibrate(made)
    before = copy.deepcopy(made.task.model.state_dict())
    assert made.step(0)["flagged"] == 6
    torch.testing.assert_close(made.task.model.state_dict(), before, atol=0, rtol=0)


def test_a_calibration_is_reused_only_for_the_same_data_and_code(tmp_path, monkeypatch):
    def calibrates(data_dir, **more):
        rounds, parts = [], {"dataset": "changing.data", "model": "changing.model"}
        made = trainer(data_dir=str(tmp_path / data_dir), **parts | COHORTS | more)
        calibrate(made, lambda: rounds.append(1))
        return bool(rounds)

    source = f"from {toys.__name__} import blobs\nfrom torch import nn\n"
    source += "def data(data_dir): return blobs(600 if str(data_dir)[-1] in 'AC' else 400)\n"
    source += "def model(): return nn.Sequential(nn.Flatten(), nn.Linear(36, 4))\n"
    (tmp_path / "changing.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert calibrates("A") and not calibrates("C", gar="median", attack="nan") and calibrates("B")
    (tmp_path / "changing.py").write_text(source + "EDITED = True\n")
    assert calibrates("A")


def test_rows_that_cannot_fit_are_refused_at_once():
    with pytest.raises(InputError, match=r"GB on cpu.*fewer --workers"):
        trainer(workers=10_000, dataset="mnist", model="mlp:hidden=40000")


@pytest.mark.parametrize("settings", [CASES["stateful"] | {"attack": "mimic"}, CASES["cohorts"]])
def test_a_long_run_holds_its_memory_flat(settings):
    made, held = trainer(**settings), []
    calibrate(made)
    tracemalloc.start()
    for steps in (range(100), range(100, 400)):
        for step in steps:
            made.step(step, logged=step % 10 == 0)
        gc.collect()
        tensors = sum(type(x) is torch.Tensor for x in gc.get_objects())
        held.append((tracemalloc.get_traced_memory()[0], tensors))
    tracemalloc.stop()
    assert held[1][0] < held[0][0] + 100_000 and held[1][1] <= held[0][1]


def test_the_attackers_pull_counts_their_rows_lengths():
    made = trainer(gar="centered_clipping:tau=1", attack="sign_flip:scale=100")
    metrics = made.step(0, logged=True)
    pulls = np.abs(metrics["weights"]) * made.exchange.rows.norm(dim=1).numpy()
    assert metrics["byzantine_pull"] == pytest.approx(pulls[7:].sum() / pulls.sum())
    assert metrics["byzantine_weight"] < 0.05 < 0.3 < metrics["byzantine_pull"]


def test_in_cohorts_the_pull_counts_each_clients_own_row():
    made = trainer(attack="sign_flip:scale=100,of=delta", **COHORTS | {"defense": "none"})
    metrics = made.step(0, logged=True)
    pulls = made.data.counts * made.exchange.rows.norm(dim=1).numpy()
    assert metrics["byzantine_pull"] == pytest.approx(pulls[9:].sum() / pulls.sum())
    assert metrics["byzantine_weight"] == pytest.approx(0.25)


def test_an_optimiser_whose_state_overflows_has_diverged(tmp_path):
    assert train(tmp_path, attack="gaussian:std=1e25")["status"] == "diverged"


def test_the_memory_check_counts_what_a_checkpoint_gathers(monkeypatch):
    row = 4 * len(trainer().task.weights)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=30 * row))
    trainer()  # 11 rows, and 5 for the model
    for more in ({"momentum": 0.9}, {"gar": "foolsgold"}):  # 11 more, and 11 again to save them
        with pytest.raises(InputError, match="fewer --workers"):
            trainer(**more)
