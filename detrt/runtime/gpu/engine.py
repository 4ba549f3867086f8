"""Loads a TensorRT engine into the GPU back end."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from detrt.core.errors import EngineError, GpuUnavailableError
from detrt.cuda.driver import Driver
from detrt.cuda.launchers import kernels_for
from detrt.cuda.machine import open_driver
from detrt.engines import plugins
from detrt.engines.compiled_cache import CompiledCache
from detrt.engines.library import Library, load_library
from detrt.engines.sidecar import Sidecar
from detrt.runtime.gpu.backend import GpuBackend, tensor_specs


def _cannot_load(library: Library, path: Path, sidecar: Sidecar) -> EngineError:
    return EngineError(
        f"{library} cannot load {path}: {library.recent_errors()}. "
        f"Free some GPU memory, or rebuild it: {sidecar.rebuild_command(path)}"
    )


def _deserialize(library: Library, path: Path, sidecar: Sidecar) -> Any:
    """The bindings keep the runtime alive with the engine. It refuses a plan that holds host code."""
    engine = library.start(library.api.Runtime).deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        raise _cannot_load(library, path, sidecar)
    return engine


class TensorRTExecutor:
    """An engine and its execution context, bound to the back end's device buffers."""

    def __init__(
        self, library: Library, driver: Driver, path: Path, sidecar: Sidecar, addresses: Mapping[str, int]
    ) -> None:
        self._library = library
        self._driver = driver
        self._scratch: list[int] = []  # device memory that the context asked for
        self._dependencies: list[Any] = []  # objects that must outlive the context
        self.description = f"{library} ({sidecar.description})"
        self._context: Any = None
        self._engine = _deserialize(library, path, sidecar)
        try:
            self._bind(path, sidecar, addresses)
        except BaseException:
            self.close()  # now, while the CUDA context is current
            raise

    def _bind(self, path: Path, sidecar: Sidecar, addresses: Mapping[str, int]) -> None:
        library = self._library
        specs = tensor_specs(sidecar.manifest)
        found = library.tensors(self._engine)
        wanted = {name: (spec.shape, getattr(library.api, spec.dtype.name)) for name, spec in specs.items()}
        differing = [name for name in wanted | found if wanted.get(name) != found.get(name)]
        if differing:
            raise EngineError(
                f"{path} does not match its sidecar in the tensor {differing[0]}. "
                f"Rebuild it: {sidecar.rebuild_command(path)}"
            )
        compiled = CompiledCache("runtime", str(library), self._driver.device, sidecar.sha256)
        self._context = library.create_context(self._engine, self._allocate, compiled, self._dependencies)
        if self._context is None or not all(self._context.set_tensor_address(name, addresses[name]) for name in specs):
            raise _cannot_load(library, path, sidecar)

    def _allocate(self, size: int) -> int:
        self._scratch.append(self._driver.allocate(size))
        return self._scratch[-1]

    def enqueue(self, stream: int) -> None:
        if not self._context.execute_async_v3(stream):
            raise EngineError(f"{self._library} cannot run the engine: {self._library.recent_errors()}")

    def can_capture(self, stream: int) -> bool:
        return self._library.can_capture(self._context, stream)

    def time_layers(self, stream: int) -> list[tuple[str, float]]:
        api = self._library.api
        times: list[tuple[str, float]] = []

        class Profiler(api.IProfiler):  # type: ignore[name-defined]
            def __init__(self) -> None:
                api.IProfiler.__init__(self)

            def report_layer_time(self, name: str, milliseconds: float) -> None:
                times.append((name, milliseconds))

        self._context.profiler = Profiler()
        self.enqueue(stream)
        self._driver.synchronize(stream)
        return list(times)

    def close(self) -> None:
        self._context = None  # first, since it needs the others
        self._dependencies.clear()
        self._engine = None
        while self._scratch:
            self._driver.free(self._scratch.pop())


def _machine_for(path: Path, sidecar: Sidecar) -> tuple[Driver, Library]:
    try:
        driver = open_driver()
        library = load_library(sidecar.library)
    except GpuUnavailableError as error:
        raise GpuUnavailableError(f"Cannot run {path}. {error} On the CPU, run {sidecar.model} instead.") from error
    sidecar.require_match(path, library, driver.device)
    if sidecar.plugins:
        plugins.register(library.api, kernels_for(driver))
    return driver, library


def open_engine(path: Path, sidecar: Sidecar) -> GpuBackend:
    driver, library = _machine_for(path, sidecar)
    return GpuBackend(sidecar.manifest, driver, partial(TensorRTExecutor, library, driver, path, sidecar))


def layer_precisions(path: Path, sidecar: Sidecar) -> Counter[str]:
    """How many of the engine's layers run at each precision."""
    driver, library = _machine_for(path, sidecar)
    with driver.current():
        return library.layer_precisions(_deserialize(library, path, sidecar))
