"""Keeps a damaged, mismatched or hostile ONNX file from getting any further than being read."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.core.operators import DOMAIN

SEAL_KEY = "detrt_crc32"
MAX_BYTES = 2**31 - 1  # protobuf's limit
CURE = "Copy or export it again."


class GraphError(DetrtError):
    """A runtime cannot load or run a graph."""

    def __init__(self, what: str, reason: str, cure: str) -> None:
        super().__init__(what, reason, cure)
        self.reason = reason

    def __str__(self) -> str:
        return "{} ({}). {}".format(*self.args)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """For the first real use of a graph, which finds what the checks here cannot."""
    try:
        yield
    except GraphError as error:
        raise DetrtError(f"{path} is damaged. {CURE} ({error.reason})") from error
    except (DetrtError, OSError, MemoryError):
        raise
    except Exception as error:  # a graph that lies about itself breaks the rewrites in many ways
        raise DetrtError(f"{path} is damaged. {CURE} ({type(error).__name__}: {error})") from error


def _seal(body: bytes | memoryview) -> bytes:
    """A metadata entry. Protobuf merges what is appended to a message, so the file stays plain ONNX."""
    entry = onnx.StringStringEntryProto(key=SEAL_KEY, value=f"{len(body):010} {zlib.crc32(body):08x}")
    return onnx.ModelProto(metadata_props=[entry]).SerializeToString()


def sealed(model: onnx.ModelProto) -> bytes:
    """The bytes of its file, which end in their own checksum."""
    body = model.SerializeToString()
    return body + _seal(body)


def _is_sealed(data: bytes, path: Path) -> bool:
    """Older files have no seal, and one that another tool has saved anew is no longer the length that it states."""
    size = len(_seal(b""))
    found, expected = data[-size:], _seal(memoryview(data)[:-size])
    if found[:-8] == expected[:-8] and found != expected:
        raise DetrtError(
            f"{path} is damaged: its checksum is wrong. {CURE} "
            f"If you edited it on purpose, remove its metadata entry {SEAL_KEY}."
        )
    return found == expected


def parse(path: Path) -> tuple[onnx.ModelProto, bytes | None]:
    """The model without its seal; and its bytes, if no seal vouches for them."""
    if path.stat().st_size > MAX_BYTES:
        raise DetrtError(f"{path} is over ONNX's limit of 2 GB, so it is not a model. Check the path.")
    data = path.read_bytes()
    intact = _is_sealed(data, path)
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise DetrtError(f"{path} is damaged or is not an ONNX file. {CURE}") from error
    for entry in [entry for entry in model.metadata_props if entry.key == SEAL_KEY]:
        model.metadata_props.remove(entry)
    return model, None if intact else data


def _within(
    nodes: Iterable[onnx.NodeProto], attributes: Iterable[onnx.AttributeProto] = ()
) -> Iterator[onnx.NodeProto | onnx.TensorProto]:
    for node in nodes:
        yield node
        yield from _within((), node.attribute)
    for attribute in attributes:
        for field, value in attribute.ListFields():  # not by its stated type, which may lie
            if field.name in ("t", "g", "sparse_tensor"):
                yield from _parts(value)
            elif field.name in ("tensors", "graphs", "sparse_tensors"):
                yield from (part for each in value for part in _parts(each))


def _parts(whole: object) -> Iterator[onnx.NodeProto | onnx.TensorProto]:
    """Every node and tensor, however deep it lies."""
    if isinstance(whole, onnx.TensorProto):
        yield whole
    elif isinstance(whole, onnx.SparseTensorProto):
        yield from (whole.values, whole.indices)
    elif isinstance(whole, onnx.FunctionProto):
        yield from _within(whole.node, whole.attribute_proto)
    elif isinstance(whole, onnx.GraphProto):
        yield from _within(whole.node)
        yield from (part for each in (*whole.initializer, *whole.sparse_initializer) for part in _parts(each))


def require_self_contained(model: onnx.ModelProto, path: Path) -> None:
    """External data makes a runtime read a path or an address, and a foreign operator may load a library."""
    for part in (part for whole in (model.graph, *model.functions) for part in _parts(whole)):
        if isinstance(part, onnx.NodeProto):
            if part.domain not in ("", "ai.onnx", DOMAIN):
                raise DetrtError(
                    f"{path} has the operator {part.op_type!r} of {part.domain!r}, which detrt does not run. {CURE}"
                )
        elif part.data_location == part.EXTERNAL or part.external_data:
            raise DetrtError(f"{path} keeps weights in other files, and detrt reads none. Save it as one file.")


def require_well_formed(data: bytes, path: Path) -> None:
    """Only after `require_self_contained`: the checker looks for external files."""
    try:
        onnx.checker.check_model(data)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise DetrtError(f"{path} is damaged ({str(error).splitlines()[0]}). {CURE}") from error


def require_match(model: onnx.ModelProto, manifest: Manifest, path: Path) -> None:
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    }
    batch, (width, height) = manifest.batch, manifest.canvas
    for name, shape in ("image", [batch, height, width, 3]), ("scores", [batch, manifest.max_detections]):
        if shapes.get(name) != shape:
            raise DetrtError(
                f"{path} does not match its manifest: {name} has the shape {shapes.get(name)}, not {shape}. {CURE}"
            )
