"""What a new INT8 engine really is: its layers' precisions, and its time against FP16."""

import logging
import statistics
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from detrt.core.cache import scratch_folder
from detrt.core.child import in_child
from detrt.core.errors import DetrtError
from detrt.cuda.driver import CudaError
from detrt.engines.builder import BuildJob, build_plan
from detrt.engines.sidecar import Sidecar
from detrt.evaluation.latency import take_turns
from detrt.runtime.backend import detect_each
from detrt.runtime.gpu.engine import layer_precisions, open_engine
from detrt.video.sources import read_image

log = logging.getLogger(__name__)

WARM_UP, ROUNDS = 6, 30


def _time(int8: Path, fp16: Path, sidecar: Sidecar, image: Path) -> list[float]:
    with closing(open_engine(int8, sidecar)) as first, closing(open_engine(fp16, sidecar)) as second:
        contenders = {"int8": partial(detect_each, first), "fp16": partial(detect_each, second)}
        times = take_turns(contenders, [[read_image(image)] * sidecar.manifest.batch] * ROUNDS, WARM_UP)
    return [statistics.median(each) for each in times.values()]


def report_int8(path: Path, sidecar: Sidecar, job: BuildJob, image: Path) -> None:
    """The engine is checked and written already, so a failure here costs only the report."""
    try:
        counts = in_child("Inspecting the engine", layer_precisions, path, sidecar)
        log.info("Layers built: %s.", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()) or "not reported")
        log.info("%s is ready. Building an FP16 engine to time it against; Ctrl-C skips this.", path)
        with scratch_folder() as folder:
            rival = folder / "fp16.engine"
            at_fp16 = replace(job.settings, precision="fp16")
            in_child("The FP16 build", build_plan, replace(job, plan=str(rival), settings=at_fp16))
            int8, fp16 = in_child("The timing", _time, path, rival, sidecar, image)
    except (DetrtError, CudaError, OSError) as error:
        log.warning("The engine could not be compared with FP16. %s", error)
    except KeyboardInterrupt:
        log.info("Skipped the comparison with FP16.")
    else:
        log.info("Frame to boxes: INT8 %.2f ms, FP16 %.2f ms (%.2fx).", int8, fp16, fp16 / int8)
        if int8 >= fp16:
            log.warning("INT8 is no faster than FP16 on this GPU. Build the original model with --precision fp16.")
