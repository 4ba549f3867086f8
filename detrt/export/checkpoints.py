"""Reads a checkpoint safely, finds the model in it, and loads its tensors strictly."""

import json
import logging
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.export.saved import names_in, settings_in
from detrt.export.settings import Choices
from detrt.export.unpickling import Inert, load_safely

log = logging.getLogger(__name__)

State = dict[str, Tensor]

_USUAL_KEYS = ("model", "state_dict", "model_state_dict")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
_MAX_NESTING = 4


@dataclass
class Checkpoint:
    state: State  # of every model in the file, each under its own prefix
    saved: dict[str, Any] = field(default_factory=dict)  # the training configuration, if it was stored
    names: dict[str, Any] = field(default_factory=dict)  # what may be class names, by where they were found
    model: nn.Module | None = None  # if the whole model was pickled


def _needs_pickle(path: Path) -> DetrtError:
    return DetrtError(
        f"{path} cannot be read safely: it holds a pickled model, or objects whose loading could run code. "
        "If you trust the file, add --allow-pickle. Otherwise ask for torch.save(model.state_dict(), FILE)."
    )


def _load_safetensors(path: Path) -> dict[str, Any]:
    """As a table like those of `torch.save`. The format's metadata is text, which may be JSON."""
    with safetensors.safe_open(path, "pt") as file:
        content = dict(file.metadata() or {})
    for key, text in content.items():
        with suppress(ValueError):
            content[key] = json.loads(text)
    return content | {"state_dict": safetensors.torch.load_file(path)}


def _load(path: Path, allow_pickle: bool) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return _load_safetensors(path)
        return torch.load(path, map_location="cpu", weights_only=False) if allow_pickle else load_safely(path)
    except Exception as error:  # each kind of damage raises its own kind
        if "torchscript" in str(error).lower():
            raise DetrtError(f"{path} is TorchScript. Save model.state_dict() from the original model.") from error
        if isinstance(error, ImportError | AttributeError) and allow_pickle:
            raise DetrtError(f"{path} needs code that is not here ({error}). Put it on PYTHONPATH.") from error
        if isinstance(error, pickle.UnpicklingError) and not allow_pickle and _starts_as_checkpoint(path):
            raise _needs_pickle(path) from error
        raise DetrtError(f"{path} is truncated or is not a checkpoint. Copy or save it again.") from error


def read_checkpoint(path: Path, choices: Choices, arguments: Sequence[str], allow_pickle: bool = False) -> Checkpoint:
    """`arguments` are patterns for the families' own settings, which are sought at any depth."""
    require_file(path)
    content = _load(path, allow_pickle)
    found = dict(_models_in(content))
    names = names_in(content, path.name)
    saved = settings_in(content, arguments)
    for keys in found:  # a table that holds a model may hold its configuration too
        if len(keys) > 1:
            saved |= settings_in(content.get(keys[0]), arguments)

    tables = {keys: table for keys, table in found.items() if isinstance(table, Mapping)}
    modules = {".".join(keys): module for keys, module in found.items() if _is_pickled_model(module)}
    if modules and (not tables or modules.keys() & _USUAL_KEYS):
        model = modules[choose_model(list(modules), path.name, choices)]
        return Checkpoint(model.state_dict(), saved, names, model)
    if found and not tables:
        raise _needs_pickle(path)
    if not tables:
        what = f"the entries {', '.join(map(str, list(content)[:8]))}" if isinstance(content, Mapping) else "no table"
        raise DetrtError(f"{path} has {what}, but no state dict. Save one: torch.save(model.state_dict(), FILE)")
    return Checkpoint(_merged(tables), saved, names)


def _is_pickled_model(content: Any) -> bool:
    """A loss may be pickled beside a model, but has no parameters."""
    return isinstance(content, nn.Module) and next(content.parameters(), None) is not None


def _merged(tables: Mapping[tuple[str, ...], Mapping[Any, Any]]) -> State:
    """The tensors of every state dict. If there are several, the keys that lead to each become its prefix."""
    state = {}
    for keys, table in tables.items():
        prefix = keys if len(tables) > 1 else ()
        for name, value in table.items():
            if isinstance(value, Tensor):
                state[".".join([*prefix, str(name)])] = value
    return state


def _starts_as_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2).startswith((b"PK", b"\x80"))


def _holds_tensors(content: Any) -> bool:
    """Whether it is a state dict, whose names have dots; a loss saved beside one has none."""
    if not isinstance(content, Mapping):
        return False
    return any(isinstance(value, Tensor) and "." in str(name) for name, value in content.items())


def _models_in(content: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each state dict and each pickled model, with the keys that lead to it."""
    is_unloaded_model = isinstance(content, Inert) and "_modules" in vars(content)
    if isinstance(content, nn.Module) or is_unloaded_model or _holds_tensors(content):
        yield keys, content
    elif isinstance(content, dict) and len(keys) < _MAX_NESTING:
        for key, inner in content.items():
            yield from _models_in(inner, (*keys, str(key)))


def _short_names(prefixes: Sequence[str]) -> list[str]:
    """Each prefix without the parts that all begin with, up to the first part that tells it from the others."""
    parts = [prefix.rstrip(".").split(".") for prefix in prefixes]
    while len({each[0] for each in parts}) == 1 and min(map(len, parts)) > 1:
        parts = [each[1:] for each in parts]
    if len({each[0] for each in parts}) == len(parts):
        parts = [each[:1] for each in parts]
    return [".".join(each) or "model" for each in parts]


def choose_model(prefixes: Sequence[str], source: str, choices: Choices) -> str:
    """The one that --weights-key names, else the averaged one, which is the one that training code evaluates."""
    if len(prefixes) == 1:
        return prefixes[0]
    by_name = dict(zip(_short_names(prefixes), prefixes, strict=True))
    holds = f"{source} holds several models: {', '.join(by_name)}."
    name = choices.given("weights_key", choices.assumed.get("weights_key"))
    if name is None:
        likely = [*filter(_AVERAGED.search, by_name), *(key for key in _USUAL_KEYS if key in by_name)]
        if not likely:
            raise DetrtError(f"{holds} Choose one with --weights-key.")
        name = choices.assumed["weights_key"] = likely[0]
        choices.other_models = [other for other in by_name if other != name]
        log.warning("%s Using %s; --weights-key chooses another.", holds, name)
    if name not in by_name:
        raise DetrtError(f"--weights-key is {name}, but {holds} Choose one of those.")
    return by_name[name]


def renamed(state: Mapping[str, Tensor], rules: Mapping[str, str]) -> State:
    result = dict(state)
    for pattern, replacement in rules.items():
        result = {re.sub(pattern, replacement, name): tensor for name, tensor in result.items()}
    return result


def without_prefix(state: Mapping[str, Tensor], landmarks: str, source: str, choices: Choices) -> State:
    """The tensors of the model that `choices` picks, without the prefix that wrappers add to them.

    `landmarks` is a pattern for the start of some of their names.
    """
    state = renamed(state, {r"\b_orig_mod\.": ""})  # torch.compile may wrap a part of the model, too
    matches = (re.match(rf"((?:[^.]+\.)*?)(?:{landmarks})", name) for name in state)
    prefixes = list(dict.fromkeys(match[1] for match in matches if match)) or [""]
    prefix = choose_model(prefixes, source, choices)
    inner = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    own = {
        name.removeprefix(prefix): value
        for name, value in state.items()
        if name.startswith(prefix) and not name.startswith(inner)
    }
    if len(prefixes) == 1 and len(own) < len(state):
        log.info("Leaving out %d tensor(s) that lie outside the model at %r.", len(state) - len(own), prefix)
    return own


def shape_of(state: Mapping[str, Tensor], name: str, source: str) -> tuple[int, ...]:
    if name not in state:
        raise DetrtError(f"{source} lacks the tensor {name}. Check that the whole model was saved.")
    return tuple(state[name].shape)


def count_of(state: Mapping[str, Tensor], prefix: str) -> int:
    """The length of the numbered list of modules at `prefix`."""
    matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in state)
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def load_strictly(model: nn.Module, state: Mapping[str, Tensor], source: str, architecture: str) -> None:
    def shapes(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
        return {name: list(value.shape) for name, value in tensors.items() if "num_batches_tracked" not in name}

    targets = model.state_dict()
    wanted = shapes(targets)
    given = shapes(state)
    misshapen = [name for name in wanted if name in given and given[name] != wanted[name]]
    faults = [f"{name} is missing" for name in wanted if name not in given]
    faults += [f"{name} is unexpected" for name in given if name not in wanted]
    faults += [f"{name} is {given[name]}, not {wanted[name]}" for name in misshapen]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise DetrtError(
            f"{source} does not fit {architecture}: {'; '.join(faults[:3])}{more}. If the architecture is your own, "
            "build it in a function: detrt export package.module:function --weights FILE"
        )
    for name in wanted:
        targets[name].copy_(state[name])
        if not targets[name].isfinite().all():
            raise DetrtError(f"{source} has NaN or infinity in {name}: training diverged, or FP16 overflowed.")
