"""The two detection operators as TensorRT IPluginV3 plugins.

Their base classes come from whichever TensorRT is loaded, so the behaviour is written here as mixins
and joined to those classes by `creators`.
"""

import math
from collections.abc import Sequence
from dataclasses import Field, fields
from functools import cache
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np

from detrt.core.errors import DetrtError
from detrt.core.operators import MAX_LEVELS, BatchedNMS, MultiLevelRoIAlign
from detrt.cuda.launchers import Kernels, Pyramid, nms_workspace_size, roi_align_workspace_size

PLUGIN_NAMESPACE = ""
_UNUSED = -1.0  # fills the fields of levels that a model does not have


def plugin_name(operator: type) -> str:
    return f"Detrt{operator.__name__}"


def _field_names(field: Field[Any]) -> list[str]:
    """Every plugin field is one number: under numpy 2, TensorRT 10.3 reads a list as its first value repeated."""
    return [field.name] if field.type in (int, float) else [f"{field.name}_{i}" for i in range(MAX_LEVELS)]


def field_values(operator: type, op: object = None) -> dict[str, int | float]:
    """The settings of `op` as plugin fields. With no `op`, blanks of the right types."""
    values: dict[str, int | float] = {}
    for field in fields(operator):
        given = np.ravel(getattr(op, field.name, [])).tolist()
        for name, value in zip_longest(_field_names(field), given, fillvalue=_UNUSED):
            values[str(name)] = int(value) if field.type is int else float(value)
    return values


def _read_fields(operator: type, collection: Any) -> Any:
    """The operator that a PluginFieldCollection describes."""
    given = {field.name: field.data.item() for field in collection}
    if missing := field_values(operator).keys() - given.keys():
        raise DetrtError(f"{plugin_name(operator)} was given no {', '.join(sorted(missing))}.")
    values = {}
    for field in fields(operator):
        if field.name in given:
            values[field.name] = given[field.name]
        else:  # one for each level
            per_level = [given[name] for name in _field_names(field)]
            values[field.name] = tuple(value for value in per_level if value != _UNUSED)
    return operator(**values)


class _Fields:
    """A PluginFieldCollection, with everything that it points to: TensorRT keeps raw pointers."""

    def __init__(self, trt: Any, values: dict[str, int | float]) -> None:
        self._arrays = []
        self._fields = []
        for name, value in values.items():
            whole = isinstance(value, int)
            self._arrays.append(np.array([value], np.int32 if whole else np.float32))
            kind = trt.PluginFieldType.INT32 if whole else trt.PluginFieldType.FLOAT32
            self._fields.append(trt.PluginField(name, self._arrays[-1], kind))
        self._vector = trt.PluginFieldCollection(self._fields)
        # The real structure, not the vector: converting the vector would hand TensorRT a temporary.
        self.collection = trt.PluginFieldCollection_(self._vector)


class _Plugin:
    """Holds nothing but the operator's settings: shapes and formats come with each `enqueue`.

    Make one only to hand it to TensorRT: the bindings corrupt memory if Python itself collects a plugin.
    """

    trt: ClassVar[Any]
    kernels: ClassVar[Kernels]
    operator: ClassVar[type]
    version: ClassVar[str]
    output_count: ClassVar[int]

    def __init__(self, op: Any) -> None:
        for base in type(self).__bases__[1:]:
            base.__init__(self)  # type: ignore[misc]
        self.op = op
        self.plugin_name = plugin_name(self.operator)
        self.plugin_version = self.version
        self.plugin_namespace = PLUGIN_NAMESPACE
        self.num_outputs = self.output_count
        self._fields = _Fields(self.trt, field_values(self.operator, op))

    def get_capability_interface(self, kind: Any) -> "_Plugin":
        return self

    def clone(self) -> "_Plugin":
        return type(self)(self.op)

    def attach_to_context(self, context: Any) -> "_Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._fields.collection

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        """TensorRT requires this and the next two; there is nothing to prepare or choose."""

    def on_shape_change(self, inputs: Any, outputs: Any) -> None: ...

    def set_tactic(self, tactic: int) -> None: ...


class _Nms(_Plugin):
    operator = BatchedNMS
    version = "1"
    output_count = 4

    def get_output_data_types(self, input_types: Any) -> list[Any]:
        return [self.trt.float32, self.trt.float32, self.trt.int32, self.trt.int32]

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
        batch = inputs[0][0]
        k = builder.constant(self.op.max_output)
        shapes = [batch, k, builder.constant(4)], [batch, k], [batch, k], [batch]
        return [self.trt.DimsExprs(shape) for shape in shapes]

    def supports_format_combination(self, position: int, tensors: Any, input_count: int) -> bool:
        desc = tensors[position].desc
        wanted = [self.trt.float32, self.trt.float32, *self.get_output_data_types(None)][position]
        return bool(desc.type == wanted and desc.format == self.trt.TensorFormat.LINEAR)

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return nms_workspace_size(self.op, tuple(inputs[1].desc.dims))

    def enqueue(
        self,
        descs: Any,
        output_descs: Any,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        self.kernels.nms(self.op, tuple(descs[1].dims), inputs, outputs, workspace, stream)


class _RoiAlign(_Plugin):
    operator = MultiLevelRoIAlign
    version = "2"
    output_count = 1

    def get_output_data_types(self, input_types: Any) -> list[Any]:
        return [input_types[1]]

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
        sides = builder.constant(self.op.output_height), builder.constant(self.op.output_width)
        return [self.trt.DimsExprs([inputs[0][0], inputs[0][1], *sides, inputs[1][1]])]

    def supports_format_combination(self, position: int, tensors: Any, input_count: int) -> bool:
        """The first feature map chooses; the other maps follow it, and the output takes its type."""
        trt = self.trt
        formats = trt.TensorFormat
        desc = tensors[position].desc
        first = tensors[1].desc
        if position == 0:
            allowed = [(trt.float32, formats.LINEAR)]
        elif position == 1:
            allowed = [(trt.float16, formats.HWC8), (trt.float32, formats.HWC)]
            allowed += [(trt.float16, formats.LINEAR), (trt.float32, formats.LINEAR)]
        else:
            allowed = [(first.type, first.format if position < input_count else formats.LINEAR)]
        return (desc.type, desc.format) in allowed

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        batch, per_image, _ = tuple(inputs[0].desc.dims)
        return roi_align_workspace_size(batch, per_image)

    def enqueue(
        self,
        descs: Any,
        output_descs: Any,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        formats = self.trt.TensorFormat
        first = descs[1]
        channels = first.dims[1]
        strides = {formats.LINEAR: 0, formats.HWC: channels, formats.HWC8: 8 * math.ceil(channels / 8)}
        shapes = [tuple(desc.dims) for desc in descs[1:]]
        pyramid = Pyramid(inputs[1:], shapes, first.type == self.trt.float16, strides[first.format])
        self.kernels.roi_align(self.op, inputs[0], descs[0].dims[1], pyramid, outputs[0], workspace, stream)


class _UnorderedRoiAlign(_RoiAlign):
    """For engines built with version 1, whose plans reserve no workspace in which to order the boxes."""

    version = "1"

    def enqueue(
        self,
        descs: Any,
        output_descs: Any,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        super().enqueue(descs, output_descs, inputs, outputs, 0, stream)


_BEHAVIOURS: tuple[type[_Plugin], ...] = _Nms, _RoiAlign, _UnorderedRoiAlign
PLUGINS = {plugin_name(each.operator): each.version for each in (_Nms, _RoiAlign)}  # those of a new engine
LOADABLE_PLUGINS = [(plugin_name(each.operator), each.version) for each in _BEHAVIOURS]


def creators(trt: Any, kernels: Kernels) -> list[Any]:
    """The objects through which TensorRT makes each plugin."""

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self, behaviour: type[_Plugin]) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            bases = (
                behaviour,
                trt.IPluginV3,
                trt.IPluginV3OneCore,
                trt.IPluginV3OneBuild,
                trt.IPluginV3OneRuntime,
            )
            self.operator = behaviour.operator
            self.name = plugin_name(self.operator)
            self.plugin_version = behaviour.version
            self.plugin_namespace = PLUGIN_NAMESPACE
            self._plugin = type(trt.IPluginV3)(self.name, bases, {"trt": trt, "kernels": kernels})
            self._fields = _Fields(trt, field_values(self.operator))
            self.field_names = self._fields.collection

        def create_plugin(self, name: str, collection: Any, phase: Any) -> Any:
            return self._plugin(_read_fields(self.operator, collection))

    return [Creator(behaviour) for behaviour in _BEHAVIOURS]


@cache
def register(trt: Any, kernels: Kernels) -> list[Any]:
    """Must precede parsing and deserialising. The cache keeps the creators alive, as the registry needs."""
    made = creators(trt, kernels)
    for creator in made:
        if not trt.get_plugin_registry().register_creator(creator, PLUGIN_NAMESPACE):
            raise DetrtError(f"TensorRT already has another plugin named {creator.name}. Unload that library.")
    return made
