"""Lines of ONNX's text syntax that both operators use."""

from collections.abc import Iterable, Sequence


def floats(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.9e}" for value in values)


def integers(values: Iterable[float]) -> str:
    return ", ".join(f"{value:d}" for value in values)


def constants(**values: float | Sequence[int]) -> str:
    """Float scalars, and int64 vectors for shapes and axes."""
    return "\n".join(
        f"{name} = Constant <value_ints = {list(value)}> ()"
        if isinstance(value, Sequence)
        else f"{name} = Constant <value_float = {value:.9e}> ()"
        for name, value in values.items()
    )


def sides(boxes: str, prefix: str, axis: int) -> str:
    """Splits `boxes` into x1, y1, x2 and y2, and adds their area."""
    return f"""
        {prefix}x1, {prefix}y1, {prefix}x2, {prefix}y2 = Split <axis = {axis}, num_outputs = 4> ({boxes})
        {prefix}width = Sub ({prefix}x2, {prefix}x1)
        {prefix}height = Sub ({prefix}y2, {prefix}y1)
        {prefix}area = Mul ({prefix}width, {prefix}height)"""
