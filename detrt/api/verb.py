"""Makes a public function of one that takes a class of arguments."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from detrt.core.options import Options, declared
from detrt.core.wording import in_keywords, naming_keywords

P = ParamSpec("P")
Arguments = TypeVar("Arguments", bound=Options)
Outcome = TypeVar("Outcome")


def _signature(group: Any, function: Callable[..., Any]) -> inspect.Signature:
    """That of the class, with plain types."""
    options = declared(group)
    parameters = [
        parameter.replace(annotation=options[name].type) if name in options else parameter
        for name, parameter in inspect.signature(group).parameters.items()
    ]
    return inspect.Signature(parameters, return_annotation=inspect.signature(function).return_annotation)


def _docstring(group: Any, function: Callable[..., Any]) -> str:
    lines = [f"{name}: {in_keywords(each.help, group)}" for name, each in declared(group).items()]
    return f"{inspect.getdoc(function)}\n\nArguments:\n" + textwrap.indent("\n".join(lines), "    ")


def verb(arguments: Callable[P, Arguments]) -> Callable[[Callable[[Arguments], Outcome]], Callable[P, Outcome]]:
    """The public function has a parameter for each field of the class `arguments`, as type checkers see it too."""
    group: Any = arguments

    def decorate(function: Callable[[Arguments], Outcome]) -> Callable[P, Outcome]:
        signature = _signature(group, function)

        @functools.wraps(function)
        def public(*args: P.args, **keywords: P.kwargs) -> Outcome:
            try:
                signature.bind_partial(*args, **keywords)  # names a typo, where `bind` would miss what it stood for
                signature.bind(*args, **keywords)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            with naming_keywords(group):
                return function(arguments(*args, **keywords))

        public.__doc__ = _docstring(group, function)
        public.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
        public.__annotations__["return"] = signature.return_annotation
        vars(public)["__signature__"] = signature
        return public

    return decorate
