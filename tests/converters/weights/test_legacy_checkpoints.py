import pytest
import torch

from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.converters.weights.legacy_checkpoints import load_legacy
from caffe_compat.errors import CaffeCompatError


@pytest.fixture
def saved(tmp_path):
    values = torch.arange(24.0)
    state = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3)).state_dict()
    state |= {
        "view.weight": values[4:16].reshape(3, 4).T,
        "shared.weight": values,
        "half.weight": values.half(),
        "parameter.weight": torch.nn.Parameter(values.double()),
        "empty.weight": torch.zeros(0),
    }
    torch.save({"epoch": 3, "state_dict": state}, path := tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    return path, state


def test_tensors_come_back_as_they_were_saved(saved):
    path, state = saved
    with path.open("rb") as file:
        found = load_legacy(file, path.stat().st_size)
    assert found["epoch"] == 3
    torch.testing.assert_close(found["state_dict"], state, rtol=0, atol=0)


def test_a_file_cut_anywhere_is_refused(saved):
    path, _ = saved
    content = path.read_bytes()
    for length in [*range(1, len(content), 37), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(CaffeCompatError, match="damaged"):
            read_weights(path)


def test_a_file_cut_in_the_length_of_an_empty_tensor_is_refused(tmp_path):
    torch.save({"empty.weight": torch.zeros(0)}, path := tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CaffeCompatError, match="damaged"):
        read_weights(path)
