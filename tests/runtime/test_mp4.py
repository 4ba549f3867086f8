import av
import numpy as np
import pytest

from detrt.runtime.outputs.mp4 import Mp4, defragment
from detrt.runtime.results import Result
from detrt.runtime.sources import Frame, Source
from detrt.runtime.status import Status
from tests.doubles.timed_backend import scattered
from tests.runtime.conftest import PICTURE

CAMERA = Source.parse("0")
NOTHING = scattered((160, 120), 0, np.random.default_rng(0))


def record(path, images, live=False):
    with path.open("wb") as file:
        video = Mp4(file.write)
        for index, image in enumerate(images):
            frame = Frame(image, "0", index, index / 10, 10)
            video.write(Result(frame, NOTHING, NOTHING, Status("0", live), 10, 0.05), CAMERA)
        video.finish()
    return path


@pytest.mark.parametrize("finished", [False, True])
def test_every_file_says_that_detrt_wrote_it(tmp_path, finished):
    path = record(tmp_path / "a.mp4", [PICTURE] * 3)
    if finished:
        defragment(path)
    with av.open(path) as container:
        assert container.metadata["comment"] == "detrt"
