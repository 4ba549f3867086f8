"""Calls the user's function that builds a model."""

import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from detrt.core.errors import DetrtError

_CLASS_COUNT = re.compile(r"(n|nb|num|number)_?(of_)?(class(es)?|labels|categories)", re.IGNORECASE)


def _arguments(function: Callable[..., Any], spec: str, classes: int | None) -> dict[str, int]:
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_required = parameter.default is parameter.empty and not is_variadic
        if _CLASS_COUNT.fullmatch(name) and classes:
            arguments[name] = classes
        elif _CLASS_COUNT.fullmatch(name) and is_required:
            raise DetrtError(f"{spec} needs {name}, which detrt reads from the weights. Add --weights FILE.")
        elif is_required:
            raise DetrtError(
                f"{spec} needs the argument {name}. Give it a default, or name a function that needs none."
            )
    return arguments


def call_factory(spec: str, classes: int | None) -> Any:
    """The model of `module:function`. A function that takes the number of classes gets `classes`."""
    module, _, name = spec.rpartition(":")
    sys.path.insert(0, str(Path(module).parent.resolve() if module.endswith(".py") else Path.cwd()))
    try:
        names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
        if name not in names:
            raise DetrtError(f"{module} has no {name}. Name a function in it that returns the model.")
        factory = names[name]
        return factory if isinstance(factory, nn.Module) else factory(**_arguments(factory, spec, classes))
    except DetrtError:
        raise
    except Exception as error:  # the user's own code
        raise DetrtError(f"{spec} failed with {type(error).__name__}: {error}. detrt -v shows where.") from error
    finally:
        del sys.path[0]
