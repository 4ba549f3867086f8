"""Keeps a damaged, mismatched or hostile ONNX file from getting any further than being read."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.core.operators import DOMAIN

SEAL_KEY = "detrt_crc32"
MAX_BYTES = 2**31 - 1  # protobuf's limit
REMEDY = "Copy or export it again."
_CHECKSUM_DIGITS = 8


class GraphError(DetrtError):
    """A runtime cannot load or run a graph."""

    def __init__(self, what: str, reason: str, remedy: str) -> None:
        super().__init__(what, reason, remedy)
        self.reason = reason

    def __str__(self) -> str:
        return "{} ({}). {}".format(*self.args)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Reports a failure inside the block as damage to the file at `path`.

    Put it around the first real use of a graph, which finds what the checks here cannot.
    """
    try:
        yield
    except GraphError as error:
        raise DetrtError(f"{path} is damaged. {REMEDY} ({error.reason})") from error
    except (DetrtError, OSError, MemoryError):
        raise
    except Exception as error:  # a graph that lies about itself breaks the rewrites in many ways
        raise DetrtError(f"{path} is damaged. {REMEDY} ({type(error).__name__}: {error})") from error


def _seal(body: bytes | memoryview) -> bytes:
    """A metadata entry with the length and the checksum of `body`.

    Protobuf merges what is appended to a message, so the file stays plain ONNX.
    """
    entry = onnx.StringStringEntryProto(key=SEAL_KEY, value=f"{len(body):010} {zlib.crc32(body):08x}")
    return onnx.ModelProto(metadata_props=[entry]).SerializeToString()


def sealed(model: onnx.ModelProto) -> bytes:
    """The bytes of the model's file, which end in their own checksum."""
    body = model.SerializeToString()
    return body + _seal(body)


def _is_sealed(data: bytes, path: Path) -> bool:
    """Whether the file ends in a seal that matches it. A seal with the right length and a wrong checksum is an error.

    Older files have no seal, and one that another tool has saved anew is no longer the length that its seal states.
    """
    size = len(_seal(b""))
    found = data[-size:]
    expected = _seal(memoryview(data)[:-size])
    states_this_length = found[:-_CHECKSUM_DIGITS] == expected[:-_CHECKSUM_DIGITS]
    if states_this_length and found != expected:
        raise DetrtError(
            f"{path} is damaged: its checksum is wrong. {REMEDY} "
            f"If you edited it on purpose, remove its metadata entry {SEAL_KEY}."
        )
    return found == expected


def parse(path: Path) -> tuple[onnx.ModelProto, bytes | None]:
    """Returns the model without its seal, and the file's bytes if it is unsealed and so needs a closer check."""
    if path.stat().st_size > MAX_BYTES:
        raise DetrtError(f"{path} is over ONNX's limit of 2 GB, so it is not a model. Check the path.")
    data = path.read_bytes()
    intact = _is_sealed(data, path)
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise DetrtError(f"{path} is damaged or is not an ONNX file. {REMEDY}") from error
    for entry in [entry for entry in model.metadata_props if entry.key == SEAL_KEY]:
        model.metadata_props.remove(entry)
    return model, None if intact else data


def _contents(part: object) -> Iterator[onnx.NodeProto | onnx.TensorProto]:
    """Every node and tensor in a part of a model, however deep it lies."""
    if isinstance(part, onnx.NodeProto | onnx.TensorProto):
        yield part
    for child in _children(part):
        yield from _contents(child)


def _children(part: object) -> Sequence[object]:
    """The parts directly inside `part` that are nodes or tensors, or may hold some."""
    match part:
        case onnx.NodeProto():
            return part.attribute
        case onnx.AttributeProto():
            return _attribute_values(part)
        case onnx.GraphProto():
            return [*part.node, *part.initializer, *part.sparse_initializer]
        case onnx.FunctionProto():
            return [*part.node, *part.attribute_proto]
        case onnx.SparseTensorProto():
            return [part.values, part.indices]
    return []


def _attribute_values(attribute: onnx.AttributeProto) -> list[object]:
    """Its tensors and graphs, by the fields that are set. The type that it states may be a lie."""
    values = []
    for field, value in attribute.ListFields():
        if field.name in ("t", "g", "sparse_tensor"):
            values.append(value)
        elif field.name in ("tensors", "graphs", "sparse_tensors"):
            values.extend(value)
    return values


def require_self_contained(model: onnx.ModelProto, path: Path) -> None:
    """Refuses external data, which makes a runtime read a path or an address, and operators that may load a library."""
    for whole in (model.graph, *model.functions):
        for part in _contents(whole):
            if isinstance(part, onnx.NodeProto) and part.domain not in ("", "ai.onnx", DOMAIN):
                raise DetrtError(
                    f"{path} has the operator {part.op_type!r} of {part.domain!r}, which detrt does not run. {REMEDY}"
                )
            if isinstance(part, onnx.TensorProto) and (part.data_location == part.EXTERNAL or part.external_data):
                raise DetrtError(f"{path} keeps weights in other files, and detrt reads none. Save it as one file.")


def require_well_formed(data: bytes, path: Path) -> None:
    """Runs ONNX's checker. Call `require_self_contained` first, since the checker looks for external files."""
    try:
        onnx.checker.check_model(data)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise DetrtError(f"{path} is damaged ({str(error).splitlines()[0]}). {REMEDY}") from error


def require_match(model: onnx.ModelProto, manifest: Manifest, path: Path) -> None:
    """Refuses a graph whose input and output do not have the shapes that its manifest states."""
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    }
    width, height = manifest.canvas
    expected = {
        "image": [manifest.batch, height, width, 3],
        "scores": [manifest.batch, manifest.max_detections],
    }
    for name, shape in expected.items():
        if shapes.get(name) != shape:
            raise DetrtError(
                f"{path} does not match its manifest: {name} has the shape {shapes.get(name)}, not {shape}. {REMEDY}"
            )
