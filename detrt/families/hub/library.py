"""transformers, which only this family needs, and the models and image processors that it builds."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from detrt.core.errors import DetrtError, needs_extra
from detrt.export.checkpoints import State, require_finite
from detrt.families.hub.architectures import ARCHITECTURES, usual_processing

with needs_extra("hub", "Exporting this model"):
    import transformers

_NAMES_SHOWN = 3
_CHECKS_SWITCH = "TRANSFORMERS_DISABLE_TORCH_CHECK"


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers reports each load at length, and detrt says what matters itself."""
    logs = transformers.logging
    verbosity = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


@contextmanager
def without_checks() -> Iterator[None]:
    """transformers checks its tensors' values as it runs, which a graph of fixed shapes cannot hold."""
    before = os.environ.get(_CHECKS_SWITCH, "0")
    os.environ[_CHECKS_SWITCH] = "1"
    try:
        yield
    finally:
        os.environ[_CHECKS_SWITCH] = before


def configuration_from(settings: Mapping[str, Any], source: str) -> Any:
    """From the contents of a config.json."""
    if settings.get("auto_map"):
        raise DetrtError(
            f"{source} comes with code of its own (auto_map in its config.json), which detrt never runs. "
            "If transformers' own class for it will do, remove auto_map."
        )
    model_type = settings["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise DetrtError(
            f"{source} is a {ARCHITECTURES[model_type].title}, which transformers {transformers.__version__} lacks. "
            "Run: pip install --upgrade transformers"
        )
    try:
        with _quietly():
            return transformers.CONFIG_MAPPING[model_type].from_dict(dict(settings))
    except Exception as error:  # its validators raise errors of their own
        raise DetrtError(f"transformers cannot use the configuration of {source}: {error}") from error


def model_class(config: Any) -> Any:
    return transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING[type(config)]


def model_from(config: Any, state: State, source: str) -> nn.Module:
    """With every one of these tensors, under the names of any release. None is left at its random start."""
    with _quietly(), needs_extra("hub", f"The backbone of {source}"):
        model, report = model_class(config).from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    counters = re.compile(r"num_batches_tracked$")
    problems = {
        "lacks": report["missing_keys"],
        "has other shapes for": [entry[0] for entry in report["mismatched_keys"]],
        "has tensors that the model has no place for:": report["unexpected_keys"],
    }
    for problem, names in problems.items():
        if names := sorted(name for name in names if not counters.search(name)):
            listed = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
            raise DetrtError(
                f"{source} does not fit its {ARCHITECTURES[config.model_type].title} configuration: it {problem} "
                f"{listed}. Give the configuration that it was trained with: detrt export FOLDER --weights FILE"
            )
    for name, tensor in model.state_dict().items():
        require_finite(tensor, name, source)
    return model.eval()


def use_plain_attention(model: Any) -> None:
    """Matrix products and a softmax, which every TensorRT reads."""
    with _quietly():
        model.set_attn_implementation("eager")


def usual_processor(config: Any) -> Any:
    return getattr(transformers, ARCHITECTURES[config.model_type].processor)(**usual_processing(config))


def processor_from(settings: Mapping[str, Any], config: Any, source: str) -> Any:
    """From the contents of a preprocessor_config.json. Older ones name a feature extractor, or a fast form."""
    usual = ARCHITECTURES[config.model_type].processor
    saved_name = settings.get("image_processor_type") or settings.get("feature_extractor_type") or usual
    name = re.sub(r"(FeatureExtractor|ImageProcessor(Fast|Pil))$", "ImageProcessor", saved_name)
    known = {architecture.processor for architecture in ARCHITECTURES.values()}
    if name not in known or settings.get("auto_map"):
        raise DetrtError(f"{source} has the image processor {saved_name}, which detrt cannot reproduce. Use {usual}.")
    try:
        with _quietly():
            return getattr(transformers, name).from_dict({**settings, "device": None})
    except Exception as error:  # as above
        raise DetrtError(f"transformers cannot use the image processor of {source}: {error}") from error
