"""Files of tensors come back as they were saved, or not at all."""

from pathlib import Path

import pytest
import torch

from ddp_byz import InputError
from ddp_byz.common.files import load_tensors, save_tensors
from tests.training import toys

FIRST_RELEASE = Path(toys.__file__).with_name("format_1") / "flat/checkpoint.pt"


@pytest.mark.parametrize("written_by", ["us", "the first release"])
def test_4_kib_zeroed_anywhere_are_noticed(written_by, tmp_path):
    path = tmp_path / "state.pt"
    save_tensors({"step": 3, "rows": [torch.arange(1.0, size) for size in (9, 5000, 700)]}, path)
    assert load_tensors(path)["rows"][1][-1] == 4999
    whole = (path if written_by == "us" else FIRST_RELEASE).read_bytes()
    path.write_bytes(whole)
    assert load_tensors(path)
    for start in range(0, len(whole) - 100, 251):
        path.write_bytes((whole[:start] + bytes(4096) + whole[start + 4096 :])[: len(whole)])
        with pytest.raises(InputError, match=r"state\.pt is damaged"):
            load_tensors(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*gone\.pt: No such file"):
        load_tensors(tmp_path / "gone.pt")
