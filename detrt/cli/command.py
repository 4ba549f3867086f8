"""Makes a command of a function whose first parameter is a class of arguments."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import MISSING
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from detrt.core.options import Declared, declared

_KEYWORD = inspect.Parameter.KEYWORD_ONLY

Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the figures to this file.")]


def _typer_type(each: Declared) -> Any:
    """Numbers and switches are typer's to read. All else stays text, which the option itself parses."""
    if each.option.repeated:
        return list[str]
    kinds = {*get_args(each.type), each.type}
    is_text = each.option.parse is not None
    return next((kind for kind in (bool, int, float) if kind in kinds and not is_text), str)


def _parameter(each: Declared) -> inspect.Parameter:
    option, kind = each.option, _typer_type(each)
    if option.positional:
        details = typer.Argument(metavar=option.metavar, help=each.help, show_default=False)
    elif kind is bool:
        (flag,) = each.flags
        flags = flag if each.default is False else f"{flag}/--no-{flag.removeprefix('--')}"
        details = typer.Option(flags, help=each.help, show_default=False)
    else:
        text = f"{each.help} May be repeated." if option.repeated else each.help
        details = typer.Option(*each.flags, metavar=option.metavar, help=text, show_default=False)
    default = inspect.Parameter.empty if each.default is MISSING else None  # the class fills in the real one
    return inspect.Parameter(each.name, _KEYWORD, annotation=Annotated[kind, details], default=default)


def command(function: Callable[..., None]) -> Callable[..., None]:
    """The command has an option for each of those arguments, and then the function's other parameters."""
    first, *own = inspect.signature(function).parameters.values()
    group = first.annotation
    parameters = [_parameter(each) for each in declared(group).values()]
    parameters += [parameter.replace(kind=_KEYWORD) for parameter in own]

    @functools.wraps(function)
    def run(**values: Any) -> None:
        typed = {name: values.pop(name) for name in declared(group)}
        function(group(**{name: value for name, value in typed.items() if value not in (None, [])}), **values)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
