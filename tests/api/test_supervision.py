import runpy
import sys
from pathlib import Path

import av
import numpy as np
import pytest

from detrt import DetrtError, export_onnx
from tests.doubles.timed_backend import scattered
from tests.support import shapes


@pytest.mark.parametrize("count", [0, 3])
def test_detections_convert_with_their_names_and_share_no_memory(count):
    found = scattered((100, 100), count, np.random.default_rng(0))
    theirs = found.to_supervision()
    assert (len(theirs), theirs["class_name"].tolist()) == (count, found.labels)
    for name in "xyxy", "confidence", "class_id":
        np.testing.assert_array_equal(getattr(theirs, name), getattr(found, name))
        assert not np.shares_memory(getattr(theirs, name), getattr(found, name))


def test_without_supervision_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(DetrtError, match=r"pip install .*\[supervision\]"):
        scattered((100, 100), 1, np.random.default_rng(0)).to_supervision()


def test_the_example_counts_a_square_that_moves_down(tiny_model, scenes, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers")
    model = tmp_path / "a.onnx"  # below this threshold, the tiny model finds more squares inside the square
    export_onnx(tiny_model, model, labels=shapes.LABELS, check=scenes, score_threshold=0.6)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30)
        stream.codec_context.width, stream.codec_context.height = 240, 160
        for top in range(5, 105, 3):
            image = np.full((160, 240, 3), 110, np.uint8)
            image[top : top + 50, 90:140] = shapes.COLOURS[1]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode())
    monkeypatch.setattr(sys, "argv", ["count.py", str(model), str(tmp_path / "a.mp4"), "square"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/count.py"))
    assert capsys.readouterr().out.endswith("0 up, 1 down\n")
