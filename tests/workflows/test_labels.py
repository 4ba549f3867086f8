import pytest

from detrt.errors import DetrtError
from detrt.workflows.labels import fit_labels, read_labels


def test_a_file_as_notepad_saves_it(tmp_path):
    (tmp_path / "labels.txt").write_bytes("\ufeffcat \r\n\r\n猫\r\n\r\n".encode())
    assert read_labels(tmp_path / "labels.txt") == ["cat", "猫"]
    (tmp_path / "labels.txt").write_text("cat", encoding="utf-16")
    with pytest.raises(DetrtError, match="Save it as UTF-8"):
        read_labels(tmp_path / "labels.txt")


def test_the_background_may_be_left_out_but_no_class_may():
    assert fit_labels(["a", "b"], 3, ["background"]) == ("background", "a", "b")
    assert fit_labels(["bg", "a", "b"], 3, ["background"]) == ("bg", "a", "b")
    for names, background in (["a"], ["background"]), (["__background__", "a"], ["background"]), (["a", "b"], []):
        with pytest.raises(DetrtError, match="the model has 3 classes"):
            fit_labels(names, 3, background)
