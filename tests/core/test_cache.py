import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from detrt import DetrtError
from detrt.core import cache
from detrt.core.cache import cached, scratch_folder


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
        "import time; from detrt.core.cache import cached\n"
        "cached('b.onnx', 1, lambda path: (print('made'), time.sleep(1), path.write_text('x')))"
    )
    children = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(child.communicate()[0] for child in children) == [b"", b"made\n"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_used", set())
    return tmp_path / "cache"


def test_the_least_recently_used_entries_go_and_nothing_else(root, monkeypatch):
    monkeypatch.setenv("DETRT_CACHE_LIMIT", "3.5 kB")
    (root / "mine-0123456789abcdef").mkdir(parents=True)
    (root / "mine-0123456789abcdef/notes.txt").write_bytes(bytes(9000))

    def use(name, when):
        cache._used.clear()  # as a new process
        path = cached(name, 0, lambda path: path.write_bytes(bytes(1000)))
        if when:
            os.utime(path.with_name(".sha256"), (when, when))

    for when, name in enumerate("abc", 1):
        use(name, when)
    use("a", None)
    use("d", None)
    assert sorted(path.name for path in root.glob("[!.]*/[!.]*")) == ["a", "c", "d", "notes.txt"]


def test_what_this_process_uses_outlives_the_limit(root, monkeypatch):
    monkeypatch.setenv("DETRT_CACHE_LIMIT", "0KB")
    assert all(path.exists() for path in [cached(name, 0, lambda path: path.write_text("x")) for name in "ab"])
    monkeypatch.setenv("DETRT_CACHE_LIMIT", "10")
    with pytest.raises(DetrtError, match="DETRT_CACHE_LIMIT is '10'"):
        cached("c", 0, Path.touch)


def test_a_full_or_unwritable_cache_is_named(root, monkeypatch):
    with pytest.raises(DetrtError, match=r"is on a full disk .* Set DETRT_CACHE"):
        cached("a", 0, lambda path: Path("/dev/full").write_text("x"))
    with pytest.raises(FileNotFoundError):  # not the cache's fault
        cached("a", 0, lambda path: (root.parent / "missing").read_text())
    (root / "file").touch()
    monkeypatch.setenv("DETRT_CACHE", str(root / "file/below"))
    with pytest.raises(DetrtError, match=r"file/below, cannot be written to .* Set DETRT_CACHE"), scratch_folder():
        pass


def test_what_a_killed_command_left_is_cleared_and_a_living_ones_is_not(root, tmp_path):
    script = (
        "import sys, pathlib; from detrt.core.cache import scratch_folder; from detrt.core.files import atomic\n"
        "with scratch_folder() as scratch, atomic(pathlib.Path(sys.argv[1])) as draft:\n"
        "    (scratch / 'frame.png').touch(), draft.touch(), print(flush=True), sys.stdin.read()"
    )

    def command(name, **options):
        child = subprocess.Popen([sys.executable, "-c", script, tmp_path / name], stdout=subprocess.PIPE, **options)
        child.stdout.readline()
        return child

    living, killed = command("living.onnx", stdin=subprocess.PIPE), command("killed.onnx", stdin=subprocess.PIPE)
    killed.kill()
    killed.communicate()
    assert len(list(root.rglob("frame.png"))) == 2
    command("next.onnx", stdin=subprocess.DEVNULL).communicate()
    assert len(list(root.rglob("frame.png"))) == 1
    assert sorted(path.name for path in tmp_path.rglob("*.onnx")) == ["living.onnx", "next.onnx"]
    living.communicate()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "living.onnx", "next.onnx"]


@pytest.mark.parametrize("change", ["edit a kernel", "edit a loose file", "rename a folder"])
def test_any_change_to_the_package_changes_every_key(tmp_path, monkeypatch, change):
    package = shutil.copytree(
        Path(cache.__file__).parents[1], tmp_path / "detrt", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(cache, "__file__", str(package / "core/cache.py"))
    monkeypatch.setattr(cache, "code_version", cache.code_version.__wrapped__)
    before = cached("a", 0, Path.touch)
    if change == "rename a folder":
        (package / "export").rename(package / "exports")
    else:
        next(package.rglob("*.cu" if change == "edit a kernel" else "manifest.py")).write_text("")
    assert cached("a", 0, Path.touch) != before
