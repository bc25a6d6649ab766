import gzip
import struct

import pytest

from ddp_byz.tasks.datasets import IDX_FILES


@pytest.fixture
def idx_folder(tmp_path):
    """Four files in MNIST's format. Each split is three images of 2 x 4, with pixels 0 to 23."""
    folder = tmp_path / "idx"
    folder.mkdir()
    images = struct.pack(">4I", 2051, 3, 2, 4) + bytes(range(24))
    labels = struct.pack(">2I", 2049, 3) + bytes(range(3))
    for name, data in zip(IDX_FILES, [images, labels] * 2, strict=True):
        (folder / name).write_bytes(gzip.compress(data))
    return folder
