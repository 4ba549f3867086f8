import subprocess
import sys

from detrt.workflows.cache import cached


def test_an_entry_is_made_once_per_key_and_again_if_damaged():
    made = []

    def get(key):
        return cached("a.onnx", key, lambda path: made.append(path.write_text("whole")))

    assert get(1) == get(1) != get(2)
    get(1).write_text("whoops")
    assert get(1).read_text() == "whole"
    get(1).unlink()
    assert get(1).read_text() == "whole"
    assert len(made) == 4


def test_two_processes_make_an_entry_once():
    script = (
        "import time; from detrt.workflows.cache import cached\n"
        "cached('b.onnx', 1, lambda path: (print('made'), time.sleep(1), path.write_text('x')))"
    )
    children = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(child.communicate()[0] for child in children) == [b"", b"made\n"]
