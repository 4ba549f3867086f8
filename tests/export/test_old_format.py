"""Checkpoints in the format before PyTorch 1.6."""

import argparse
import os
import pickle

import pytest
import torch

from detrt.export.unpickling import Inert, load_safely


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
        return tmp_path / "old.pth"

    return save


def test_every_type_view_and_setting_comes_back(saved):
    grid = torch.arange(24.0).reshape(4, 6)
    types = "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
    tensors = {name: grid.to(getattr(torch, name)) for name in types}
    tensors |= {"whole": grid, "view": grid[1:, ::2].T, "empty": torch.zeros(0, 3), "scalar": torch.tensor(7)}
    tensors |= {"parameter": torch.nn.Parameter(grid + 1), **torch.nn.BatchNorm2d(2).state_dict()}
    content = load_safely(saved({"model": tensors, "args": argparse.Namespace(size=[1, 2], name="café")}))
    torch.testing.assert_close(content["model"], tensors, rtol=0, atol=0)
    assert content["args"] == argparse.Namespace(size=[1, 2], name="café")


def test_no_code_is_run(saved, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert isinstance(load_safely(saved([MakesFolder()]))[0], Inert)
    assert not (tmp_path / "made").exists()
    with pytest.raises(pickle.UnpicklingError, match="pickled model"):
        load_safely(saved(torch.nn.Linear(1, 1)))


@pytest.mark.parametrize("lost", [1, 4000, 4004])
def test_a_cut_file_is_refused(saved, lost):
    path = saved({"weight": torch.ones(1000)})
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(EOFError):
        load_safely(path)
