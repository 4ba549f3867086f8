"""DETR's files on the Hugging Face Hub. This module imports no PyTorch."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from detrt.canvas import ResizeRule
from detrt.errors import DetrtError
from detrt.manifest import reading


def fetch(repo: str, name: str, *, refresh: bool = True) -> Path | None:
    """The file in the local Hub cache, or None if the repository lacks it."""
    if not refresh and isinstance(cached := try_to_load_from_cache(repo, name), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        reason = str(error).strip().partition("\n")[0]
        raise DetrtError(
            f"Cannot fetch {repo} from the Hugging Face Hub: {reason}\n"
            "Check the name and the network, or export the model on another machine and copy the ONNX file."
        ) from error


def read_json(repo: str, name: str, *, refresh: bool = True) -> dict[str, Any]:
    if (path := fetch(repo, name, refresh=refresh)) is None:
        return {}
    with reading(path, "Delete it, and it will be fetched again."):
        return dict(json.loads(path.read_bytes()))


def revision(repo: str) -> str:
    """The commit that this machine has of `repo`. The network is used only if it has none."""
    if (path := fetch(repo, "config.json", refresh=False)) is None:
        raise DetrtError(f"{repo} has no config.json, so it is not a transformers DETR model. Check the name.")
    return path.parent.name


def resize_rule(processor: dict[str, Any]) -> ResizeRule:
    """Reads both forms of preprocessor_config.json: sizes as a table, or as two numbers."""
    size = processor.get("size", 800)
    if isinstance(size, int):
        return ResizeRule("detr", size, processor.get("max_size", 1333))
    if not size.get("shortest_edge"):
        raise DetrtError(f"The model's image processor resizes to {size}; detrt needs a shortest_edge.")
    return ResizeRule("detr", size["shortest_edge"], size.get("longest_edge") or 1333)
