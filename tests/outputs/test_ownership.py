import json
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from detrt.core.errors import DetrtError
from detrt.outputs.ownership import marked
from tests.support.commands import write_video
from tests.support.results import PICTURE, run_on_double


@pytest.fixture(autouse=True)
def media(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backend()
    write_video(tmp_path / "x.ts", 2)
    cv2.imwrite("photo.png", PICTURE)


def write_foreign(path):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".mp4":
        write_video(path, 3)
    elif path.suffix in (".json", ".jsonl"):
        path.write_text(json.dumps([{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 0.5}]))
    else:
        cv2.imwrite(str(path), PICTURE)


@pytest.mark.parametrize(
    ("source", "target", "file"),
    [
        ("x.ts", "{source}.mp4", "x.mp4"),
        ("x.ts", "a.jsonl", "a.jsonl"),
        ("x.ts", "out/", "out/x-000001.jpg"),
        ("photo.png", "a.json", "a.json"),
        *[("photo.png", f"a.{suffix}", f"a.{suffix}") for suffix in ("jpg", "png", "bmp", "webp", "tif")],
    ],
)
def test_run_replaces_its_own_files_and_others_only_if_told(source, target, file):
    write_foreign(path := Path(file))
    theirs = path.read_bytes()
    with pytest.raises(DetrtError, match=f"{file} exists.*--overwrite"):
        run_on_double([source], [target])
    assert path.read_bytes() == theirs
    run_on_double([source], [target], overwrite=True)
    first = path.read_bytes()
    run_on_double([source], [target], conf=1)
    assert theirs != first != path.read_bytes()
    run_on_double([source], [target])


def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_work(backend):
    def appear(frames):
        if next(turns) == 1200:  # more than the output's queue holds, so it has begun
            Path("a.jsonl").write_text("theirs")

    turns = iter(range(2000))
    backend(watch=appear)
    write_video(Path("long.mp4"), 1210, (64, 64))
    with pytest.raises(DetrtError, match="did not write it"):
        run_on_double(["long.mp4"], ["a.jsonl"])
    assert Path("a.jsonl").read_text() == "theirs"
    assert len(Path("a.partial.jsonl").read_text().splitlines()) == 1210


def test_an_input_is_never_replaced():
    with pytest.raises(DetrtError, match="also an input"):
        run_on_double(["photo.png"], ["photo.png"], overwrite=True)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp", ".tif"])
def test_the_mark_changes_no_pixel(suffix):
    plain = cv2.imencode(suffix, PICTURE)[1]
    Path(name := f"a{suffix}").write_bytes(marked(plain.tobytes()))
    np.testing.assert_array_equal(cv2.imread(name), cv2.imdecode(plain, cv2.IMREAD_COLOR))
    with PIL.Image.open(name) as picture:
        np.testing.assert_allclose(np.asarray(picture)[..., ::-1], PICTURE, atol=3)
