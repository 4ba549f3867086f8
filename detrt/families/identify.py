"""Finds the family of a manifest, of a transformers configuration or of a set of tensors. No PyTorch here."""

from collections.abc import Iterable

from detrt.core.errors import DetrtError
from detrt.families import FAMILIES
from detrt.families.family import Family


def find_family(name: str) -> Family | None:
    """The family that a manifest names, or None if this release does not have it."""
    return next((family for family in FAMILIES if family.name == name), None)


def family_named(name: str) -> Family:
    family = find_family(name)
    if family is None:
        raise DetrtError(f"This detrt does not know the model family {name!r}. Upgrade detrt.")
    return family


def family_of_model_type(model_type: str) -> Family | None:
    return next((family for family in FAMILIES if model_type in family.model_types), None)


def supported_models() -> str:
    """Their titles, for a message."""
    *first, last = (family.full_title for family in FAMILIES)
    return f"{', '.join(first)} and {last}"


def unsupported(source: str, what: str) -> DetrtError:
    return DetrtError(f"{source} is {what}, which detrt does not support. It exports {supported_models()}.")


def family_of_tensors(tensor_names: Iterable[str], source: str) -> Family:
    """The first family that recognises them. So one family may take the models that another lists as relatives."""
    names = list(tensor_names)
    for family in FAMILIES:
        if family.recognises(names):
            return family
    nearest_first = [family for family in reversed(FAMILIES) if family.has_landmarks(names)]
    for family in (*nearest_first, *FAMILIES):
        if relative := family.relative_among(names):
            raise unsupported(source, relative)
    raise DetrtError(
        f"{source} is none of the models that detrt exports: {supported_models()}. "
        f"Its tensors begin: {', '.join(names[:3])}."
    )
