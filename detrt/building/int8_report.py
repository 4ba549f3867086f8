"""What a new INT8 engine really is: its layers' precisions, and its time against FP16."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from detrt.core.cache import scratch_folder
from detrt.core.child import in_child
from detrt.core.errors import DetrtError
from detrt.cuda.driver import CudaError
from detrt.engines.builder import BuildJob, build_plan
from detrt.engines.sidecar import Sidecar
from detrt.evaluation.latency import median_latencies
from detrt.runtime.gpu.engine import layer_precisions, open_engine
from detrt.video.sources import read_image

log = logging.getLogger(__name__)

WARM_UP = 6
TURNS = 30


def report_int8(path: Path, sidecar: Sidecar, job: BuildJob, image: Path) -> None:
    """Logs both. The engine is checked and written already, so a failure here costs only the report."""
    try:
        _report_layers(path, sidecar)
        _report_speed(path, sidecar, job, image)
    except (DetrtError, CudaError, OSError) as error:
        log.warning("The engine could not be compared with FP16. %s", error)
    except KeyboardInterrupt:
        log.info("Skipped the comparison with FP16.")


def _report_layers(path: Path, sidecar: Sidecar) -> None:
    counts = in_child("Inspecting the engine", layer_precisions, path, sidecar)
    listing = ", ".join(f"{count} {precision}" for precision, count in counts.most_common())
    log.info("Layers built: %s.", listing or "not reported")


def _report_speed(path: Path, sidecar: Sidecar, job: BuildJob, image: Path) -> None:
    log.info("%s is ready. Building an FP16 engine to time it against; Ctrl-C skips this.", path)
    with scratch_folder() as folder:
        fp16_path = folder / "fp16.engine"
        fp16_settings = replace(job.settings, precision="fp16")
        in_child("The FP16 build", build_plan, replace(job, plan=str(fp16_path), settings=fp16_settings))
        int8_ms, fp16_ms = in_child("The timing", _time_both, path, fp16_path, sidecar, image)
    log.info("Frame to boxes: INT8 %.2f ms, FP16 %.2f ms (%.2fx).", int8_ms, fp16_ms, fp16_ms / int8_ms)
    if int8_ms >= fp16_ms:
        log.warning("INT8 is no faster than FP16 on this GPU. Build the original model with --precision fp16.")


def _time_both(int8_path: Path, fp16_path: Path, sidecar: Sidecar, image: Path) -> list[float]:
    with closing(open_engine(int8_path, sidecar)) as int8, closing(open_engine(fp16_path, sidecar)) as fp16:
        return median_latencies([int8, fp16], [read_image(image)], TURNS, WARM_UP)
