import subprocess
import sys
from pathlib import Path

import torch

from detrt.datasets.coco import Dataset

ROOT = Path(__file__).parents[2]


def test_the_command_trains_on_the_examples_data(detrt, tiny_model, tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "parts.py", tmp_path], check=True)
    assert len(Dataset.load(tmp_path / "train" / "instances.json").images) == 240
    torch.save(tiny_model.state_dict(), tmp_path / "tiny.pth")
    model, data = (
        (f"{ROOT}/tests/support/shapes.py:untrained", "--weights", "tiny.pth"),
        ("--data", "test/instances.json"),
    )
    done = detrt("finetune", *model, *data, "--epochs", 1, "--short-side", 64, "--no-mirror", "-o", "checkpoint")
    assert "Wrote checkpoint" in done.stdout
    assert "Training on 87 images and validating on 13" in done.stderr and "Epoch 1 of 1: loss" in done.stderr
    assert torch.load(tmp_path / "checkpoint")["config"]["detrt_labels"] == ["background", "nut", "washer", "bolt"]
