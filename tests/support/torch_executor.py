"""Our fixed-shape models and kernels with PyTorch in TensorRT's place, for a GPU that has no TensorRT."""

import itertools
import math
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from detrt.core.canvas import Size
from detrt.core.manifest import INPUTS, OUTPUTS, Manifest
from detrt.core.operators import BatchedNMS, MultiLevelRoIAlign
from detrt.cuda.driver import Driver, bytes_at
from detrt.cuda.launchers import Pyramid, kernels_for, nms_workspace_size, roi_align_workspace_size
from detrt.export.loaded import LoadedModel
from detrt.export.ops import Outputs
from detrt.runtime.gpu.backend import GpuBackend, tensor_specs


def to_half(model: nn.Module) -> nn.Module:
    """FP16 weights where autocast would otherwise convert them on every call."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.half()
    return model


def fold_batch_norms(model: nn.Module) -> nn.Module:
    """Merges each batch norm into the convolution before it, as an export does."""
    for parent in list(model.modules()):
        for (_, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
                epsilon = getattr(norm, "eps", 1e-5)  # transformers' has no attribute
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                    conv.weight, conv.bias, norm.running_mean, norm.running_var, epsilon, norm.weight, norm.bias
                )
                setattr(parent, norm_name, nn.Identity())
    return model


class KernelOperators:
    """The two operators on tensors. CPU tensors go with the emulated GPU, which is waited for at once."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.kernels, self.stream = driver, kernels_for(driver), 0

    def _finish(self, tensor: Tensor) -> None:
        if not tensor.is_cuda:
            self.driver.synchronize(self.stream)

    @torch.compiler.disable
    def nms(self, op: BatchedNMS, boxes: Tensor, scores: Tensor) -> Outputs:
        inputs, slots = (boxes.contiguous(), scores.contiguous()), (len(boxes), op.max_output)
        outputs = (
            *(boxes.new_empty(shape) for shape in ((*slots, 4), slots)),
            *(boxes.new_empty(shape, dtype=torch.int32) for shape in (slots, slots[:1])),
        )
        workspace = boxes.new_empty(nms_workspace_size(op, scores.shape), dtype=torch.uint8)
        addresses = ([tensor.data_ptr() for tensor in side] for side in (inputs, outputs))
        self.kernels.nms(op, scores.shape, *addresses, workspace.data_ptr(), self.stream)
        self._finish(boxes)
        return outputs

    @torch.compiler.disable
    def roi_align(self, op: MultiLevelRoIAlign, boxes: Tensor, features: list[Tensor]) -> Tensor:
        boxes, levels = boxes.contiguous(), [level.permute(0, 2, 3, 1).contiguous() for level in features]
        channels, half = levels[0].shape[3], levels[0].dtype == torch.float16
        pooled = levels[0].new_empty(*boxes.shape[:2], op.output_height, op.output_width, channels)
        pyramid = Pyramid([level.data_ptr() for level in levels], [level.shape for level in features], half, channels)
        workspace = boxes.new_empty(roi_align_workspace_size(*boxes.shape[:2]), dtype=torch.uint8)
        self.kernels.roi_align(
            op, boxes.data_ptr(), boxes.shape[1], pyramid, pooled.data_ptr(), workspace.data_ptr(), self.stream
        )
        self._finish(boxes)
        return pooled


def _tensor_at(address: int, shape: tuple[int, ...], dtype: np.dtype, device: str) -> Tensor:
    if device == "cpu":
        return torch.from_numpy(bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape))
    interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


class TorchExecutor:
    """On a GPU the model is one graph of PyTorch's, between our plain upload, resize and download."""

    description = "PyTorch (not TensorRT)"

    def __init__(
        self, model: nn.Module, ops: KernelOperators, manifest: Manifest, addresses: Mapping[str, int], half: bool
    ) -> None:
        self._model, self._ops, self._half, self._graph = model, ops, half, None
        self._device = next(model.parameters()).device.type
        specs = tensor_specs(manifest)
        self._tensors = {name: _tensor_at(addresses[name], *specs[name], self._device) for name in specs}

    @torch.no_grad()
    def _run(self) -> None:
        with torch.autocast(self._device, torch.float16, enabled=self._half, cache_enabled=False):
            results = self._model(*(self._tensors[name] for name in INPUTS))
        for name, result in zip(OUTPUTS, results, strict=True):
            self._tensors[name].copy_(result)

    def enqueue(self, stream: int) -> None:
        self._ops.stream = stream
        if self._device == "cpu":
            self._ops.driver.synchronize(stream)
            return self._run()
        with torch.cuda.stream(ours := torch.cuda.ExternalStream(stream)):
            if self._graph is None:
                for _ in range(3):
                    self._run()
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=ours):
                    self._run()
            self._graph.replay()

    def can_capture(self, stream: int) -> bool:
        return False

    def close(self) -> None:
        self._graph = None


def torch_backend(
    loaded: LoadedModel, canvas: Size, driver: Driver, device: str, half: bool = False, compiler: str | None = None
) -> GpuBackend:
    """Moves the loaded model to `device`, which is "cpu" for the emulated GPU.

    `compiler` is a back end of torch.compile, which fuses the layers around our kernels as TensorRT would.
    """
    ops = KernelOperators(driver)
    model = fold_batch_norms(loaded.fixed_shape(canvas, ops)).to(device, memory_format=torch.channels_last)
    manifest = loaded.manifest(canvas, 1, model.nms.max_output if hasattr(model, "nms") else model.config.detections)
    model = to_half(model) if half else model
    if compiler:
        model.compile(backend=compiler, dynamic=False)
    return GpuBackend(manifest, driver, lambda addresses: TorchExecutor(model, ops, manifest, addresses, half))
