"""Reads a checkpoint safely, finds the model in it, and loads its tensors strictly."""

import json
import logging
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from detrt.export.unpickling import load_safely

log = logging.getLogger(__name__)

State = dict[str, Tensor]
Keys = tuple[str, ...]  # that lead to an entry of nested tables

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


def read_checkpoint(
    path: Path, choices: Choices, arguments: Sequence[str], landmarks: str, allow_pickle: bool = False
) -> Checkpoint:
    """`arguments` are patterns for the families' own settings, and `landmarks` is one for their tensors' names."""
    require_file(path)
    content = _load(path, allow_pickle)
    entries = dict(_entries_in(content))
    _warn_of_unnamed_averages(entries, path.name)
    found = {keys: entry for keys, entry in entries.items() if _is_module(entry) or _holds_tensors(entry)}
    if not found:
        what = f"the entries {', '.join(map(str, list(content)[:8]))}" if isinstance(content, Mapping) else "no table"
        raise DetrtError(f"{path} has {what}, but no state dict. Save one: torch.save(model.state_dict(), FILE)")

    names = names_in(content, path.name)
    saved = settings_in(content, arguments)
    for keys in found:  # a table that holds a model may hold its configuration too
        if len(keys) > 1:
            saved |= settings_in(content.get(keys[0]), arguments)

    detectors = {keys: model for keys, model in found.items() if _prefixes_of(_tensor_names(model), landmarks)}
    tables = {keys: table for keys, table in found.items() if not _is_module(table)}
    if tables and detectors.keys() <= tables.keys():  # any module is a loss or the like
        return Checkpoint(_merged(tables), saved, names)
    if detectors:
        model = _choose_entry(detectors, path.name, choices)
    else:  # the largest, which a later error describes
        model = max(found.values(), key=lambda module: len(list(_tensor_names(module))))
    if isinstance(model, nn.Module):
        return Checkpoint(model.state_dict(), saved, names, model)
    if _is_module(model):
        raise _needs_pickle(path)
    return Checkpoint(_merged({(): model}), saved, names)


def _is_module(content: Any) -> bool:
    """Whether it is a pickled module, or the stand-in that the safe loader makes for one."""
    return "_modules" in getattr(content, "__dict__", ())


def _tensor_names(model: Any) -> Iterator[str]:
    """Those of a state dict, or the parameters of a module."""
    if not _is_module(model):
        yield from map(str, model if isinstance(model, Mapping) else ())
        return
    yield from vars(model).get("_parameters", ())
    for name, child in model._modules.items():
        yield from (f"{name}.{inner}" for inner in _tensor_names(child))


def _choose_entry(models: Mapping[Keys, Any], source: str, choices: Choices) -> Any:
    """One of a file's modules and state dicts. It may hold several models in turn, which are then named after it."""
    by_prefix = {".".join(keys): model for keys, model in models.items()}
    prefixes = list(by_prefix)
    prefix = choose_model(prefixes, source, choices)
    if len(prefixes) > 1:
        choices.entry = _short_names(prefixes)[prefixes.index(prefix)] + "."
    return by_prefix[prefix]


def _warn_of_unnamed_averages(entries: Mapping[Keys, Any], source: str) -> None:
    """torch_ema and its kin save a list of parameters, with neither their names nor the buffers."""
    for keys, entry in entries.items():
        place = ".".join(keys)
        is_tensor_list = isinstance(entry, list | tuple) and any(isinstance(item, Tensor) for item in entry[:1])
        if is_tensor_list and (_AVERAGED.search(place) or "shadow" in place):
            log.warning(
                "%s holds averaged weights in %s, but as a list with no names, so they are left out. "
                "To export them, copy them into the model, as torch_ema's copy_to does, and save its state dict.",
                source,
                place,
            )
            return


def _merged(tables: Mapping[Keys, Mapping[Any, Any]]) -> State:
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


def _entries_in(content: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """What the nested tables hold, with the keys that lead to it. A state dict is one entry."""
    is_model = _is_module(content) or _holds_tensors(content)
    if not is_model and keys and _AVERAGED.search(keys[-1]) and not isinstance(content, dict):
        content = getattr(content, "__dict__", content)  # an averaging object, with the model as an attribute
    if is_model or not isinstance(content, dict):
        yield keys, content
    elif len(keys) < _MAX_NESTING:
        for key, inner in content.items():
            yield from _entries_in(inner, (*keys, str(key)))


def _short_names(prefixes: Sequence[str]) -> list[str]:
    """Each prefix without the parts that all begin with, up to the first part that tells it from the others."""
    parts = [prefix.rstrip(".").split(".") for prefix in prefixes]
    while len({each[0] for each in parts}) == 1 and min(map(len, parts)) > 1:
        parts = [each[1:] for each in parts]
    if len({each[0] for each in parts}) == len(parts):
        parts = [each[:1] for each in parts]
    return [".".join(each) or "model" for each in parts]


def _likeliest(names: Sequence[str]) -> str | None:
    """The averaged one, which is the one that training code evaluates. `ema.ema_model` beats `ema.online_model`."""
    averaged = max(names, key=lambda name: len(_AVERAGED.findall(name)))
    if _AVERAGED.search(averaged):
        return averaged
    return next((key for key in _USUAL_KEYS if key in names), None)


def _overlap(name: str, key: str) -> bool:
    """Whether they name the same model, or one names what holds the other."""
    return f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.")


def choose_model(prefixes: Sequence[str], source: str, choices: Choices) -> str:
    """The one that --weights-key names, else the likeliest."""
    if len(prefixes) == 1:
        return prefixes[0]
    names = [choices.entry + name for name in _short_names(prefixes)]
    by_name = dict(zip(names, prefixes, strict=True))
    holds = f"{source} holds several models: {', '.join(names)}."
    key = choices.assumed.get("weights_key", choices.given("weights_key"))
    if key in by_name:
        return by_name[key]
    fitting = [name for name in names if key is None or _overlap(name, key)]
    if not fitting:
        raise DetrtError(f"--weights-key is {key}, but {holds} Choose one of those.")
    if len(fitting) == 1:
        return by_name[fitting[0]]

    name = _likeliest(fitting)
    if name is None:
        raise DetrtError(f"{holds} Choose one with --weights-key.")
    choices.assumed["weights_key"] = name
    choices.other_models += [other for other in fitting if other != name]
    log.warning("%s Using %s; --weights-key chooses another.", holds, name)
    return by_name[name]


def renamed(state: Mapping[str, Tensor], rules: Mapping[str, str]) -> State:
    result = dict(state)
    for pattern, replacement in rules.items():
        result = {re.sub(pattern, replacement, name): tensor for name, tensor in result.items()}
    return result


def _prefixes_of(tensor_names: Iterable[str], landmarks: str) -> list[str]:
    """One for each detector that has these tensors."""
    matches = (re.match(rf"((?:[^.]+\.)*?)(?:{landmarks})", name) for name in tensor_names)
    return list(dict.fromkeys(match[1] for match in matches if match))


def _with_masks_applied(state: State) -> State:
    """`torch.nn.utils.prune` keeps a pruned `weight` as `weight_orig` and `weight_mask`."""
    result = dict(state)
    for name in state:
        stem = name.removesuffix("_mask")
        if stem != name and f"{stem}_orig" in state:
            result[stem] = result.pop(f"{stem}_orig") * result.pop(name)
    return result


def without_prefix(state: Mapping[str, Tensor], landmarks: str, source: str, choices: Choices) -> State:
    """The tensors of the model that `choices` picks, without the prefix that wrappers add to them.

    `landmarks` is a pattern for the start of some of their names.
    """
    state = renamed(state, {r"\b_orig_mod\.": ""})  # torch.compile may wrap a part of the model, too
    prefixes = _prefixes_of(state, landmarks) or [""]
    prefix = choose_model(prefixes, source, choices)
    inner = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    own = {
        name.removeprefix(prefix): value
        for name, value in state.items()
        if name.startswith(prefix) and not name.startswith(inner)
    }
    if len(prefixes) == 1 and len(own) < len(state):
        log.info("Leaving out %d tensor(s) that lie outside the model at %r.", len(state) - len(own), prefix)
    return _with_masks_applied(own)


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
        require_finite(targets[name], name, source)


def require_finite(tensor: Tensor, name: str, source: str) -> None:
    if not tensor.isfinite().all():
        raise DetrtError(f"{source} has NaN or infinity in {name}: training diverged, or FP16 overflowed.")
