import gzip
import hashlib
import shutil

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from ddp_byz.errors import InputError
from ddp_byz.tasks import load_dataset
from ddp_byz.tasks.datasets import IDX_FILES, MNIST_FOLDER

X, Y = torch.arange(24.0).view(4, 6), torch.tensor([0, 2, 1, 2])


@pytest.fixture
def load(monkeypatch):
    """Loads a user's dataset that returns the given value."""

    def load(value):
        monkeypatch.setitem(globals(), "own", lambda: value)
        load_dataset.cache_clear()
        return load_dataset(f"{__name__}.own", "data")

    return load


def blobs(data_dir, width: int = 2):
    (data_dir / "called").touch(exist_ok=False)
    return (torch.randn(4, width), Y), (torch.randn(4, width), Y)


def test_mnist_is_whole_and_standardised():
    data = load_dataset("mnist", "no such folder")
    assert (data.shape, data.classes) == ((1, 28, 28), 10)
    assert (len(data.train.inputs), len(data.test.inputs)) == (60_000, 10_000)
    assert (data.train.inputs.dtype, data.train.labels.dtype) == (torch.float32, torch.int64)
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    black, white = data.test.inputs.aminmax()  # by MNIST's known mean and deviation
    assert (black, white) == pytest.approx((-0.13066 / 0.30811, 0.86934 / 0.30811), abs=1e-4)


def test_the_packaged_files_have_the_checksums_that_their_credit_states():
    credit = (MNIST_FOLDER / "README.md").read_text()
    for name in IDX_FILES:
        md5 = hashlib.md5(gzip.decompress((MNIST_FOLDER / name).read_bytes())).hexdigest()
        assert f"| {name.removesuffix('.gz')} | {md5} |" in credit


def test_mnist_is_not_taken_for_fashion_mnist():
    with pytest.raises(InputError, match="holds MNIST"):
        load_dataset("fashion_mnist", MNIST_FOLDER)


@pytest.mark.parametrize("subfolder", ["", "FashionMNIST/raw"])
def test_fashion_mnist_is_found_in_both_layouts(tmp_path, idx_folder, subfolder):
    shutil.copytree(idx_folder, tmp_path / "données 1" / subfolder)
    data = load_dataset("Fashion-MNIST", tmp_path / "données 1")
    assert data.train.labels.tolist() == [0, 1, 2]
    assert data.train.inputs.shape == (3, 1, 2, 4)
    torch.testing.assert_close(
        data.train.inputs.flatten(), (X.flatten() - 11.5) / (575 / 12) ** 0.5
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: b"",
        lambda data: b"<html>Not found</html>",
        lambda data: gzip.compress(gzip.decompress(data)[:-1]),
    ],
)
def test_a_damaged_file_is_named_and_the_failure_is_not_cached(idx_folder, damage):
    path = idx_folder / IDX_FILES[2]
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with pytest.raises(InputError, match=f"{path.name} is cut short"):
        load_dataset("fashion_mnist", idx_folder)
    path.write_bytes(whole)
    assert load_dataset("fashion_mnist", idx_folder).classes == 3


def test_a_missing_file_is_named(idx_folder):
    (idx_folder / IDX_FILES[1]).unlink()
    with pytest.raises(InputError, match=f"{IDX_FILES[1]} is missing"):
        load_dataset("fashion_mnist", idx_folder)


def test_a_users_dataset_gets_its_options_and_is_loaded_once(tmp_path):
    data = load_dataset(f"{__name__}.blobs:width=5", str(tmp_path))
    assert (data.shape, data.classes) == ((5,), 3)
    assert load_dataset(f"{__name__}.blobs:width=5", str(tmp_path)) is data


def test_random_data_neither_depends_on_nor_changes_the_global_generator(tmp_path_factory):
    inputs = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        inputs.append(load_dataset(f"{__name__}.blobs", tmp_path_factory.mktemp("d")).train.inputs)
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*inputs)


@pytest.mark.parametrize(
    "split",
    [
        (X, Y),
        (X.double().numpy(), Y.int().numpy()),
        [X.tolist(), Y.tolist()],
        TensorDataset(X, Y),
        Subset(list(zip(X, Y.tolist(), strict=True)), range(4)),
    ],
)
def test_forms_of_a_users_split(load, split):
    torch.testing.assert_close(tuple(load((split, split)).test), (X, Y), rtol=0, atol=0)


def test_tokens_stay_integers(load):
    torch.testing.assert_close(load([(X.byte(), Y)] * 2).train.inputs, X.long())


def test_byte_images_are_standardised_by_channel_with_the_training_sets_figures(load):
    train = torch.tensor([[0, 10, 7], [2, 30, 7]], dtype=torch.uint8).view(2, 3, 1, 1)
    test = torch.tensor([4, 0, 9], dtype=torch.uint8).view(1, 3, 1, 1)
    data = load(((train, [0, 1]), (test, [4])))
    assert data.train.inputs.flatten().tolist() == [-1, -1, 0, 1, 1, 0]
    assert data.test.inputs.flatten().tolist() == [3, -2, 2]
    assert data.classes == 5


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (TensorDataset(X, Y), r"must return \(train, test\)"),
        ((X, Y), "training set must hold inputs and labels"),
        (((X, Y), (X, Y[:3])), r"test set has inputs of shape \(4, 6\) and labels of shape \(3,\)"),
        (((X[:0], Y[:0]), (X, Y)), "needs samples"),
        (((X, Y - 1), (X, Y)), "from 0"),
        (((X, Y / 2), (X, Y)), "must be integers"),
        (((X, Y), (X / 0, Y)), "test inputs hold NaN"),
        (((X, Y), (X[:, :5], Y)), r"training inputs are \(6,\).*test inputs \(5,\)"),
        ((Subset([(object(), 0)], [0]), (X, Y)), "must contain tensors"),
    ],
)
def test_a_users_faulty_dataset_is_named_with_the_cause(load, value, message):
    with pytest.raises(InputError, match=rf"dataset {__name__}\.own\..*{message}"):
        load(value)
