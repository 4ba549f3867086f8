"""A transformers model's files, on the Hub (by id) or in a folder (by path). This module imports no PyTorch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from detrt.core.canvas import ResizeRule, Size
from detrt.core.errors import DetrtError
from detrt.core.manifest import reading

MODEL_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
STANDARD_RESIZE = ResizeRule("detr")  # as transformers' image processors round and filter, at their default size

# Mirrors of the Hub advise a timeout of decades, which overflows in the HTTP library. A day serves as well.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


def local_file(repo: str | Path, name: str) -> Path | None:
    """The file, if this machine has it."""
    if isinstance(repo, Path):
        return repo / name if (repo / name).is_file() else None
    with suppress(HFValidationError):  # no such repository can exist
        cached = try_to_load_from_cache(repo, name)
        if isinstance(cached, str):
            return Path(cached)
    return None


def fetch(repo: str | Path, name: str, *, refresh: bool = True) -> Path | None:
    """The local file, or None if the repository lacks it."""
    cached = local_file(repo, name)
    if isinstance(repo, Path) or (cached and not refresh):
        return cached
    try:
        if not cached:  # with no network, the download itself would retry for half a minute
            with suppress(HfHubHTTPError):
                get_hf_file_metadata(hf_hub_url(repo, name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        reason = str(error).strip().partition("\n")[0]
        raise DetrtError(
            f"Cannot fetch {repo} from the Hugging Face Hub: {reason}\n"
            "Check the name and the network, or export the model on another machine and copy the ONNX file."
        ) from error


def _configuration_file(repo: str | Path, refresh: bool) -> Path:
    if (path := fetch(repo, MODEL_FILE, refresh=refresh)) is None:
        raise DetrtError(f"{repo} has no config.json, so it is not a transformers model. Check the name.")
    return path


def read_configuration(repo: str | Path, *, refresh: bool = True) -> dict[str, Any]:
    """The model's settings and its image processor's, in one table.

    `resize_rule` is None if they hold no size. `size_limit` is the size that every frame must fit in, if there is one.
    `files` has each file's own table, by its name.
    """
    settings: dict[str, Any] = {}
    files = {}
    for path in _configuration_file(repo, refresh), fetch(repo, PROCESSOR_FILE, refresh=refresh):
        if path:
            with reading(path, "Save or fetch it again."):
                files[path.name] = json.loads(path.read_bytes())
                settings |= files[path.name]
    if settings.get("do_normalize") is False:
        settings |= {"image_mean": (0, 0, 0), "image_std": (1, 1, 1)}
    return settings | {"resize_rule": resize_rule(settings), "size_limit": size_limit(settings), "files": files}


def weights(repo: str | Path) -> Path:
    for name in WEIGHTS_FILES:
        if path := fetch(repo, name):
            return path
    raise DetrtError(f"{repo} holds no model.safetensors or pytorch_model.bin. Pass the weights with --weights.")


def revision(repo: str) -> str:
    """The commit that this machine has of `repo`. The network is used only if it has none."""
    return _configuration_file(repo, refresh=False).parent.name


def size_limit(settings: Mapping[str, Any]) -> Size | None:
    size = settings.get("size")
    if isinstance(size, Mapping) and size.get("max_width") and size.get("max_height"):
        return size["max_width"], size["max_height"]
    return None


def _scaling(short_side: int, long_side: int | None) -> ResizeRule:
    return replace(STANDARD_RESIZE, short_side=short_side, long_side=long_side or STANDARD_RESIZE.long_side)


def resize_rule(settings: Mapping[str, Any]) -> ResizeRule | None:
    """From an image processor's settings, in any of their forms."""
    size = settings.get("size")
    if isinstance(size, int):
        return _scaling(size, settings.get("max_size"))
    if not isinstance(size, Mapping) or settings.get("do_resize") is False:
        return None
    if size.get("shortest_edge"):
        return _scaling(size["shortest_edge"], size.get("longest_edge"))
    if limit := size_limit(settings):
        return _scaling(min(limit), max(limit))
    if size.get("longest_edge"):
        return _scaling(size["longest_edge"], size["longest_edge"])
    if size.get("height") and size.get("width"):
        return replace(STANDARD_RESIZE, stretch=(size["width"], size["height"]))
    return None
