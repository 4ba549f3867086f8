"""The GPU back end on the emulated GPU, where nothing runs until it is waited for."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from detrt.runtime.gpu.backend import MAX_GRAPHS_PER_SLOT
from tests.doubles.executors import GraphExecutor
from tests.doubles.host_driver import HostDriver
from tests.support import oracles, shapes
from tests.support.emulated import open_gpu

FRAMES = [shapes.scene(5000 + seed)[0] for seed in range(8)]  # at the model's scale, so both resizes agree


def assert_right(path, frames, found):
    oracles.assert_same_detections(detect_each(CpuBackend(path), frames), found, 30)


@pytest.mark.parametrize("integrated", [False, True], ids=["discrete", "jetson"])
def test_a_stream_of_frames_is_one_graph_launch_each_with_no_allocation(tiny_onnx, integrated):
    driver = HostDriver(integrated=integrated)
    backend, counters = open_gpu(tiny_onnx, driver), driver.library
    detect_each(backend, FRAMES[:4])  # each slot: a warm-up, then the capture
    driver.launch = driver.allocate = driver.allocate_pinned = None
    launches, uploads = counters.hostGraphLaunches(), counters.hostUploads()
    assert_right(tiny_onnx, FRAMES, detect_each(backend, FRAMES))
    assert counters.hostGraphLaunches() - launches == len(FRAMES)
    assert counters.hostUploads() - uploads == len(FRAMES)  # a Jetson too resizes from device memory


def test_two_frames_are_in_flight_and_results_may_be_collected_late(tiny_onnx):
    driver = HostDriver()
    backend, buffer, pending = open_gpu(tiny_onnx, driver), np.empty_like(FRAMES[0]), []
    uploads = driver.library.hostUploads()
    for frame in FRAMES:
        buffer[:] = frame
        pending.append(backend.submit([buffer]))
        assert driver.library.hostUploads() - uploads == max(len(pending) - 2, 0)
    backend.close()
    assert_right(tiny_onnx, FRAMES, [result()[0] for result in pending[::-1]][::-1])


def test_a_missing_wait_would_be_noticed(tiny_onnx):
    driver = HostDriver()
    driver.wait = lambda event: None
    with pytest.raises(AssertionError):
        assert_right(tiny_onnx, FRAMES[:2], detect_each(open_gpu(tiny_onnx, driver), FRAMES[:2]))


def test_partial_batches_changing_sizes_and_strided_arrays(tiny_batch_onnx):
    backend = open_gpu(tiny_batch_onnx, HostDriver())
    frames = [shapes.scene(width, (width, 128))[0][:, ::-1] for width in range(130, 190, 4)]
    frames.append(np.asfortranarray(shapes.scene(1, (128, 160))[0]))
    for count in (1, 1, 1, 1, 4, 3, 16, 16, 16, 1):
        assert_right(tiny_batch_onnx, frames[-count:], detect_each(backend, frames[-count:]))


def test_graphs_are_bounded_and_everything_is_released(tiny_onnx):
    gc.collect()
    driver = HostDriver()
    before, backend = driver.library.hostLiveResources(), open_gpu(tiny_onnx, driver)
    for width in range(180, 150, -1):
        detect_each(backend, [FRAMES[0].repeat(2, 1)[:, :width]] * 4)
    assert driver.library.hostLiveResources() - before <= 2 * MAX_GRAPHS_PER_SLOT + 11
    backend.close()
    backend.close()
    assert driver.library.hostLiveResources() == before
    detect_each(open_gpu(tiny_onnx, driver), FRAMES)  # and if it is only dropped
    assert driver.library.hostLiveResources() == before


def test_plain_launches_where_capture_fails(tiny_onnx):
    driver = HostDriver()

    class Synchronising(GraphExecutor):
        def enqueue(self, stream):
            driver.synchronize(stream)
            super().enqueue(stream)

    launches = driver.library.hostGraphLaunches()
    assert_right(tiny_onnx, FRAMES, detect_each(open_gpu(tiny_onnx, driver, Synchronising), FRAMES))
    assert driver.library.hostGraphLaunches() == launches


def test_any_thread_may_call(tiny_onnx):
    backend = open_gpu(tiny_onnx, HostDriver())
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda frame: backend.submit([frame])()[0], FRAMES * 4))
        pool.submit(backend.close).result()
    assert_right(tiny_onnx, FRAMES * 4, found)
