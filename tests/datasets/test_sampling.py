import itertools
import re
import shutil

import numpy as np

from detrt.datasets.sampling import sampled
from detrt.video.sources import Frame, Source, read_image
from tests.support import shapes
from tests.support.commands import write_video


def seconds(samples):
    return [float(re.search(r"at ([\d.]+) s", sample.name)[1]) for sample in samples]


def test_sources_share_the_frames_and_a_video_is_covered_evenly(scenes, tmp_path, caplog):
    folder = shutil.copytree(scenes, tmp_path / "photos")
    (folder / "broken.jpg").write_text("no image")
    with sampled([write_video(tmp_path / "a.mp4", 100), folder], 16) as (photos, video):
        assert (len(photos), len(video)) == (6, 10)
        assert 0.35 < np.diff([*seconds(video), 10]).min() <= np.diff([*seconds(video), 10]).max() < 1.7
        assert read_image(video[-1].path).shape == (160, 240, 3)
    assert not video[-1].path.exists()
    assert "broken.jpg" in caplog.text


def test_a_camera_is_watched_for_the_duration(monkeypatch):
    frames = (Frame(shapes.scene(index)[0], "0", index, index / 30) for index in itertools.count())
    monkeypatch.setattr(Source, "frames", lambda source: frames)
    with sampled(["0"], 10, duration=5) as (samples,):
        assert seconds(samples) == [index / 2 for index in range(10)]
