"""Downloads from a server on the loopback address. Threads stand in for the ranks."""

import hashlib
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from torchvision import datasets

from ddp_byz.errors import InputError
from ddp_byz.tasks import downloads, load_dataset
from ddp_byz.tasks.datasets import IDX_FILES


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        server.requests.append(name)
        time.sleep(server.delay)
        if server.fault == "refused":
            return self.send_error(503)
        data = (server.folder / name).read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[:10] if server.fault else data)
        if server.fault == "stalled":
            server.closing.wait()

    def log_message(self, *args):
        pass


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def server(idx_folder, monkeypatch):
    """Serves `idx_folder`, in place of Fashion-MNIST's mirror."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.fault, server.delay = idx_folder, [], None, 0
        server.url, server.closing = f"http://127.0.0.1:{server.server_port}/", threading.Event()
        resources = [(name, md5(idx_folder / name)) for name in IDX_FILES]
        monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [server.url])
        monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(params=["cifar10", "cifar100"])
def cifar(request, server, tmp_path, monkeypatch):
    """Serves a CIFAR archive with two images a file: pure red, then pure blue."""
    source = getattr(datasets, request.param.upper())
    folder = tmp_path / "source" / source.base_folder
    folder.mkdir(parents=True)
    images = np.repeat(np.uint8([[255, 0, 0], [0, 0, 255]]), 1024, axis=1)
    for attribute in ("train_list", "test_list"):
        paths = [folder / name for name, _ in getattr(source, attribute)]
        for path in paths:
            key = "labels" if request.param == "cifar10" else "fine_labels"
            path.write_bytes(pickle.dumps({"data": images, key: [3, 9]}))
        monkeypatch.setattr(source, attribute, [[path.name, md5(path)] for path in paths])
    meta = folder / source.meta["filename"]
    meta.write_bytes(pickle.dumps({source.meta["key"]: list("abcdefghij")}))
    archive = server.folder / source.filename
    shutil.make_archive(str(archive).removesuffix(".tar.gz"), "gztar", folder.parent, folder.name)
    monkeypatch.setattr(source, "meta", source.meta | {"md5": md5(meta)})
    monkeypatch.setattr(source, "url", server.url + archive.name)
    monkeypatch.setattr(source, "tgz_md5", md5(archive))
    return request.param, source


def on_four_ranks(spec, folder):
    with ThreadPoolExecutor(4) as pool:
        return [pool.submit(load_dataset, spec, folder) for _ in range(4)]


def test_each_file_is_downloaded_once(server, tmp_path):
    server.delay = 0.05
    for rank in on_four_ranks("fashion_mnist", tmp_path / "data"):
        assert rank.result().test.labels.tolist() == [0, 1, 2]
    assert server.requests == list(IDX_FILES)


@pytest.mark.parametrize(
    ("fault", "cause"), [("refused", "503"), ("cut", "cut short"), ("stalled", "timed out")]
)
def test_a_failure_is_shared_and_leaves_no_half_file(server, tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr(downloads, "STALL_SECONDS", 1.0)
    server.fault, server.delay = fault, 0.5
    errors = [rank.exception() for rank in on_four_ranks("fashion_mnist", tmp_path / "data")]
    assert {type(error) for error in errors} == {InputError}
    [message] = set(map(str, errors))
    assert cause in message and server.url + IDX_FILES[0] in message
    assert server.requests == [IDX_FILES[0]]
    assert not [
        path for path in (tmp_path / "data").rglob("*") if path.suffix in (".gz", ".partial")
    ]

    server.fault, server.delay = None, 0
    assert load_dataset("fashion_mnist", tmp_path / "data").classes == 3


def test_cifar_is_unpacked_once_with_channels_first(server, cifar, tmp_path):
    spec, source = cifar
    for rank in on_four_ranks(spec, tmp_path / "data"):
        data = rank.result()
        assert len(data.train.labels) == 2 * len(source.train_list)
        assert data.test.labels.tolist() == [0, 1]
        colours = torch.tensor([[1.0, 0, -1], [-1, 0, 1]])[..., None, None]
        assert torch.equal(data.test.inputs, colours.expand(2, 3, 32, 32))
        assert data.train.inputs.is_contiguous()
    assert server.requests == [source.filename]


def test_damaged_cifar_files_are_named(cifar, tmp_path):
    spec, source = cifar
    (tmp_path / source.filename).write_bytes(b"half")
    with pytest.raises(InputError, match=f"{source.filename} is cut short"):
        load_dataset(spec, tmp_path)
    name = source.test_list[0][0]
    (tmp_path / "source" / source.base_folder / name).write_bytes(b"half")
    with pytest.raises(InputError, match=f"{source.base_folder}: {name}. Delete"):
        load_dataset(spec, tmp_path / "source")
