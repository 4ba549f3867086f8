"""The contenders on a GPU, all at one precision."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.peers.subjects import Subject
from detrt.core.child import in_child
from detrt.core.errors import GpuUnavailableError
from detrt.core.files import sha256
from detrt.cuda.driver import Driver
from detrt.engines.builder import BuildJob, build_plan
from detrt.engines.fallbacks import BuildSettings
from detrt.engines.library import STANDARD, Library, load_library
from detrt.engines.plugins import PLUGINS
from detrt.engines.sidecar import Sidecar
from detrt.graph.model import load_model
from detrt.runtime.backend import Backend
from detrt.runtime.gpu.engine import open_engine
from tests.support.torch_executor import fold_batch_norms, to_half, torch_backend


class _Autocast(nn.Module):
    def __init__(self, model: nn.Module, device: str, half: bool) -> None:
        super().__init__()
        model = fold_batch_norms(copy.deepcopy(model)).to(device, memory_format=torch.channels_last)
        self.model, self.device, self.half_precision = to_half(model) if half else model, device, half
        self.eval()

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        with torch.autocast(self.device, torch.float16, enabled=self.half_precision):
            return self.model(x)


def _our_engine(subject: Subject, folder: Path, library: Library, driver: Driver, precision: str) -> Backend:
    model, plan = subject.our_export(folder / "ours.onnx"), folder / "ours.engine"
    settings = BuildSettings(precision, library.has_plugins)
    in_child("The build", build_plan, BuildJob(str(model), str(plan), library.name, settings, None))
    facts = precision, library.name, library.version, driver.device.capability, sha256(plan)
    return open_engine(
        plan, Sidecar(load_model(model)[1], model.name, *facts, PLUGINS if library.has_plugins else {}, False)
    )


def contenders(
    subject: Subject, folder: Path, stack: ExitStack, driver: Driver, device: str, precision: str, with_compile: bool
) -> dict[str, Callable]:
    half = precision == "fp16"
    compiler = "inductor" if device == "cuda" else "eager"

    def ours(backend: Backend) -> Callable:
        stack.enter_context(closing(backend))
        return lambda frame: backend.submit([frame])()[0]

    def ours_on_pytorch(compiler: str | None) -> Callable:
        return ours(torch_backend(copy.deepcopy(subject.family), subject.canvas, driver, device, half, compiler))

    def compiled() -> Callable:
        """DETR whole, with CUDA graphs. Of Faster R-CNN the dense parts, since the rest changes shape."""
        model = _Autocast(subject.model, device, half)
        inner = model.model.inner
        graphed = inner.backbone if hasattr(inner, "rpn") else model
        graphed.compile(backend=compiler, dynamic=False, mode="reduce-overhead" if device == "cuda" else None)
        if hasattr(inner, "rpn"):  # a second CUDA graph would overwrite the features
            inner.rpn.head.compile(backend=compiler, dynamic=False)
        return subject.run(model, device)

    def stock_engine() -> Callable:
        """Through Polygraphy, which handles outputs whose shape depends on the data."""
        from polygraphy.backend import trt

        typed = half and library.release >= (11, 0)  # no FP16 flag there, so the export itself is FP16
        model = _Autocast(subject.model, device, typed)
        network = trt.NetworkFromOnnxPath(
            subject.stock_export(folder / "stock.onnx", model, device), strongly_typed=typed
        )
        config = trt.CreateConfig(**({"fp16": True} if half and not typed else {}))
        runner = stack.enter_context(trt.TrtRunner(trt.engine_from_network(network, config)))

        def infer(x: Tensor) -> list[Tensor]:
            torch.cuda.current_stream().synchronize()  # the runner has a stream of its own
            return list(runner.infer({"x": x}, check_inputs=False).values())

        return subject.run(infer, device)

    makers: dict[str, Callable] = {}
    try:
        library = load_library() if device == "cuda" else None
    except GpuUnavailableError:
        library = None
    if library:
        if find_spec("onnxsim"):
            makers[f"detrt, {library}"] = lambda: ours(_our_engine(subject, folder, library, driver, precision))
        else:
            print(f"  detrt on {library} is left out, since exporting needs onnxsim")
        if library.name == STANDARD:
            makers[f"stock export, {library}"] = stock_engine
    if with_compile:
        makers["detrt on torch.compile (not TensorRT)"] = lambda: ours_on_pytorch(compiler)
    makers["detrt on PyTorch (not TensorRT)"] = lambda: ours_on_pytorch(None)
    makers["PyTorch, eager, channels-last"] = lambda: subject.run(_Autocast(subject.model, device, half), device)
    if with_compile:
        makers["PyTorch, torch.compile"] = compiled
    return makers
