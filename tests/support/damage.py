"""Ways to spoil a stored model."""

import json
from pathlib import Path

import onnx
from onnx import helper

STORED = Path(__file__).parents[1] / "formats" / "v1"


def with_entry(model, **changes):
    """Changes keys of the model's manifest."""
    (entry,) = model.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | changes)
    return model


def external(location="../secret"):
    """A tensor whose data is in another file."""
    tensor = onnx.TensorProto(name="stolen", dims=[4], data_type=onnx.TensorProto.UINT8, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value=location)
    return tensor


def constant(**value):
    return helper.make_node("Constant", [], ["stolen"], **value)
