"""Live frames in shared memory: never overwritten while held, bounded, and uploaded from where they lie."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from detrt.core.errors import DetrtError
from detrt.graph.model import load_model
from detrt.runtime.backend import detect_each
from detrt.runtime.gpu.backend import GpuBackend
from detrt.video.capture.memory import MAX_BUFFERS, BufferPool, FrameBuffer, anonymous_file, buffer_of
from detrt.video.sources import Source, list_images, read_image
from tests.doubles.executors import GraphExecutor
from tests.doubles.host_driver import HostDriver
from tests.support.cameras import Camera, capture_processes
from tests.support.results import PICTURE


@pytest.fixture(scope="module")
def camera():
    with Camera("mjpeg", PICTURE, fps=200) as served:  # each frame shows its own time
        yield served


def images_of(camera):
    return closing(frame.image for frame in Source.parse(camera.url).frames())


def mapped(process="self"):
    return Path(f"/proc/{process}/maps").read_text().count("detrt-frame")


def skip(images, count):
    for _ in itertools.islice(images, count):
        pass


def test_held_frames_and_views_never_change_and_their_memory_goes_with_them(camera):
    before = mapped()
    with images_of(camera) as images:
        skip(images, 30)
        assert mapped() - before <= 3
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        kept = [(image[:8][:, ::2], image[:8, ::2].copy()) for image in itertools.islice(images, 3 * MAX_BUFFERS)]
        skip(images, 30)
        assert len(list(Path("/proc/self/fd").iterdir())) == descriptors
        assert mapped(*capture_processes()) <= MAX_BUFFERS
    assert len({copy.tobytes() for _, copy in kept}) > MAX_BUFFERS
    assert all(np.array_equal(view, copy) for view, copy in kept)
    del kept
    assert mapped() <= before


def test_a_frame_outlives_a_killed_capture_process(camera):
    with images_of(camera) as images:
        image = next(images)
        copy = image.copy()
        os.kill(*capture_processes(), signal.SIGKILL)
        with pytest.raises(DetrtError, match="Lost camera"):
            skip(images, 100)
    np.testing.assert_array_equal(image, copy)
    assert image.flags.writeable and image.flags.c_contiguous


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_the_frame_that_its_parent_lets_go(camera):
    with images_of(camera) as images:
        image = next(images)
        copy = image.copy()
        wait, go = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(not np.array_equal(image, copy))
        del image
        skip(images, 10)
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0


def open_gpu(path, driver):
    model, manifest = load_model(path)
    return GpuBackend(manifest, driver, lambda addresses: GraphExecutor(driver, model, manifest, addresses))


def in_shared_memory(pool, picture):
    """As a capture process would hand it over."""
    number, anew = pool.choose()
    if anew:
        descriptor = anonymous_file(picture.size)
        pool.replace(number, FrameBuffer(descriptor, picture.shape))
        os.close(descriptor)
    image = pool.lend(number)
    image[:] = picture
    return image


@pytest.mark.parametrize("refused", [False, True])
def test_the_gpu_reads_live_frames_in_place_or_else_from_a_copy(squares, monkeypatch, refused):
    monkeypatch.setenv("HOST_CUDA_NO_REGISTER", str(int(refused)))
    driver = HostDriver()
    before = driver.library.hostLiveResources()
    backend = open_gpu(squares, driver)
    pictures = [read_image(path) for path in list_images([squares.with_name("scenes")])][:1] * 6
    pictures = [np.roll(picture, 4 * shift, 1) for shift, picture in enumerate(pictures)]
    expected = detect_each(backend, pictures)
    assert all(map(len, expected))
    held = []
    for _ in range(3):  # connections
        pool = BufferPool()
        for picture, wanted in zip(pictures, expected, strict=True):
            image = in_shared_memory(pool, picture)
            pending = backend.submit([image])
            image[:] = 0  # a program may draw on its frame at once
            np.testing.assert_array_equal(pending()[0].xyxy, wanted.xyxy)
            in_place = driver.last_upload() == buffer_of(image).address
            del image
        assert in_place != refused
        pool.close()
        held.append((driver.library.hostLiveResources(), mapped()))
    assert held[1] == held[2]
    backend.close()
    assert driver.library.hostLiveResources() == before


def test_two_back_ends_may_share_a_frame(squares):
    picture = read_image(list_images([squares.with_name("scenes")])[0])
    backends = [open_gpu(squares, HostDriver()) for _ in range(2)]
    (expected,) = detect_each(backends[0], [picture])
    pool = BufferPool()
    while backends:
        for _, backend in itertools.product(range(3), backends):
            (found,) = detect_each(backend, [in_shared_memory(pool, picture)])
            np.testing.assert_array_equal(found.xyxy, expected.xyxy)
        backends.pop(0).close()


REGISTER = """
import numpy as np
from detrt.cuda.driver import CudaError
from detrt.cuda.machine import open_driver

image = np.full((2, 2, 3), 7, np.uint8)
with (driver := open_driver()).current():
    stream, address, back = driver.create_stream(), driver.allocate(12), driver.allocate_pinned(12)
    driver.register(image)
    try:
        driver.register(image)
    except CudaError:
        print("refused")
    driver.upload(address, image, stream)
    driver.download(back, address, stream)
    driver.synchronize(stream)
    driver.unregister(image)
    print(back.sum())
"""


@pytest.mark.parametrize("binding", ["cuda-bindings", "pycuda"])
def test_each_binding_uploads_from_registered_memory(machine, binding):
    env = os.environ | machine("", DETRT_CUDA=binding)
    assert subprocess.check_output([sys.executable, "-c", REGISTER], env=env).split() == [b"refused", b"84"]
