"""What a sidecar remembers of the command that built its engine, and that command again."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detrt.core.cache import is_cached

# The options of `detrt build` that were given, and "model". Files are relative to the engine's folder.
BuildRequest = dict[str, Any]

_FILES = ("model", "calib", "check", "data", "images")
_NUMBERS_AND_WORDS = ("precision", "frames", "duration", "method", "int8_share", "max_drop")
_SOME_SOURCE = "SOURCE"  # stands for an address, which may hold a password


def _stored(name: object, folder: Path) -> str:
    text = str(name)
    if text.isdecimal() and not Path(text).exists():  # a camera
        return text
    if re.search(r"://|!", text) and not os.path.exists(text):  # noqa: PTH110 (Path's raises on a long pipeline)
        return _SOME_SOURCE
    return os.path.join(os.curdir, os.path.relpath(Path(text).resolve(), folder.resolve()))  # noqa: PTH118


def _typed(stored: str, folder: Path) -> str:
    """A stored file's name, as seen from the current folder."""
    if not stored.startswith(os.curdir):
        return stored
    path = Path(os.path.normpath(folder.resolve() / stored))
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    text = str(path.relative_to(Path.cwd()))
    return f"./{text}" if text.startswith("-") or text.isdecimal() else text


def record_request(engine: Path, options: Mapping[str, Any]) -> BuildRequest:
    given = {name: value for name, value in options.items() if value}
    for name in given.keys() & set(_FILES):
        files = given[name] if isinstance(given[name], list) else [given[name]]
        given[name] = [_stored(file, engine.parent) for file in files]
    return given


def is_request(request: object) -> bool:
    if not isinstance(request, dict):
        return False
    files = [request[name] for name in _FILES if name in request]
    return all(isinstance(names, list) and names and all(isinstance(each, str) for each in names) for names in files)


def rebuild_command(engine: Path, model_name: str, request: BuildRequest) -> str:
    """The model is looked for where it was, and else beside the engine, since the two are often copied together."""
    folder = engine.parent
    files = {name: [_typed(each, folder) for each in request.get(name, ())] for name in _FILES}
    files["check"] = list(filter(os.path.exists, files["check"]))  # a build can do without these
    model = next(filter(os.path.exists, files.pop("model")), _typed(f"./{model_name}", folder))
    words = ["detrt", "build", model]
    for name in _NUMBERS_AND_WORDS:
        if name in request:
            words += [f"--{name.replace('_', '-')}", str(request[name])]
    if request.get("no_plugins"):
        words.append("--no-plugins")
    for name, values in files.items():
        for value in values:
            words += [f"--{name}", value]
    if not is_cached(engine):
        words += ["-o", _typed(f"./{engine.name}", folder)]
    return shlex.join(words)
