"""What the GPU back end assumes of a driver, on the emulated GPU and on a real one."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from detrt.cuda.launchers import kernels_for
from detrt.cuda.on_arrays import on_device
from detrt.video.capture.memory import anonymous_file


def test_a_graph_replays_upload_kernel_and_download_on_new_data_from_another_thread(driver):
    kernels = kernels_for(driver)
    with driver.current():
        stream, event = driver.create_stream(), driver.create_event()
        frame, result = driver.allocate_pinned(3), driver.allocate_pinned(12)
        addresses = tuple(driver.allocate(size) for size in (3, 12, 8))

        def work():
            driver.upload(addresses[0], frame, stream)
            kernels.resize(addresses, (1, 1), (2, 2), (2, 2), False, stream)
            driver.download(result, addresses[1], stream)

        graph = driver.capture(stream, work)
    if type(driver).__name__ == "PycudaDriver":
        pytest.skip("pycuda has no graphs")

    def replay(colour):
        with driver.current():
            frame[:] = colour
            graph.launch()
            driver.record(event, stream)
            driver.wait(event)
            return result.copy()

    with ThreadPoolExecutor(1) as pool:
        for colour in (1, 2, 3), (200, 100, 0):
            np.testing.assert_array_equal(pool.submit(replay, colour).result(), colour * 4)


def test_a_spoiled_capture_gives_no_graph_and_leaves_the_stream_usable(driver):
    with driver.current():
        stream, pinned, address = driver.create_stream(), driver.allocate_pinned(4), driver.allocate(4)
        assert driver.capture(stream, lambda: driver.synchronize(stream)) is None
        pinned[:] = 7
        driver.upload(address, pinned, stream)
        driver.download(back := driver.allocate_pinned(4), address, stream)
        driver.synchronize(stream)
    assert back.tolist() == [7] * 4


def test_shared_memory_can_be_registered_and_uploaded_from(driver):
    """As a capture process hands over a live frame."""
    size = 1 << 16
    with open(anonymous_file(size), "r+b") as file:  # noqa: PTH123
        shared = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
    shared[:] = np.arange(size) % 251
    copy = np.empty(size, np.uint8)
    with on_device(driver, [], [copy]) as (_, (address,), stream):
        driver.register(shared)
        driver.upload(address, shared, stream)
        driver.synchronize(stream)
        driver.unregister(shared)
    np.testing.assert_array_equal(copy, shared)
