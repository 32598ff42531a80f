import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nvidia.dali import fn
from PIL import Image

from feedline_loader.engines.dali.decoding import decode_windows
from feedline_loader.engines.dali.pipelines import DeviceConfig, PipelinePool, drop_idle_pipelines
from feedline_protocol.errors import ServerError
from feedline_protocol.ops import Decode

VALUES = {"values": np.arange(6, dtype=np.int32).reshape(3, 2)}

# Runs in a new process, because DALI chooses its allocator once.
DECODE_LARGE_IMAGES = """
import io, numpy as np, psutil
from PIL import Image
from feedline_loader.engines.dali.decoding import decode_windows
from feedline_loader.engines.dali.pipelines import DeviceConfig, PipelinePool
from feedline_protocol.ops import Decode

file, pool = io.BytesIO(), PipelinePool(DeviceConfig(1))
Image.new("RGB", (4000, 3000)).save(file, "JPEG")

def decode(rows, large_rows):
    windows = np.tile([0, 0, 8, 8], (rows, 1))
    windows[large_rows, 2:] = 3000, 4000
    decode_windows(pool, Decode(), [file.getvalue()] * rows, windows)

decode(4, [])
before = psutil.Process().memory_info().rss
decode(4, [3])
decode(2, [0, 1])
print(psutil.Process().memory_info().rss - before)
"""


def add_one(nodes):
    return [nodes["values"] + 1]


def run_values(pool, define=add_one, key=None):
    return pool.run(define, VALUES, key)[0].tolist()


def test_running_out_of_memory_is_not_blamed_on_an_image():
    inputs = {"shape": np.array([[2**26, 2**26]], np.int32)}
    with pytest.raises(ServerError, match="out of memory"):
        PipelinePool(DeviceConfig(1)).run(lambda nodes: [fn.zeros(shape=nodes["shape"])], inputs)


@pytest.mark.parametrize("bottoms", [(9, 9, 9), (9, 4, 7)], ids=["one size", "several sizes"])
def test_decoded_windows_outlive_later_calls_and_their_pipeline(bottoms):
    images = np.random.default_rng(0).integers(0, 256, (3, 9, 8, 3), np.uint8)
    buffers = [io.BytesIO() for _ in images]
    for image, buffer in zip(images, buffers, strict=True):
        Image.fromarray(image).save(buffer, "PNG")
    files = [
        buffers[0].getvalue(),
        memoryview(b"offset" + buffers[1].getvalue())[6:],
        np.frombuffer(buffers[2].getvalue(), np.uint8),
    ]
    windows = np.array([(1, 2, bottom, 8) for bottom in bottoms])
    pool = PipelinePool(DeviceConfig(1))
    decoded = decode_windows(pool, Decode(), files, windows)
    for _ in range(3):
        decode_windows(pool, Decode(), files[::-1], windows)
    assert drop_idle_pipelines(0)
    for window, image, bottom in zip(decoded, images, bottoms, strict=True):
        np.testing.assert_array_equal(window, image[1:bottom, 2:])


def test_an_idle_pipeline_runs_while_another_is_being_built():
    pool = PipelinePool(DeviceConfig(1))
    expected = run_values(pool)
    is_building, may_finish = threading.Event(), threading.Event()

    def define_slowly(nodes):
        is_building.set()
        may_finish.wait()
        return add_one(nodes)

    with ThreadPoolExecutor(2) as threads:
        try:
            building = threads.submit(run_values, pool, define_slowly, "other")
            assert is_building.wait(60)
            assert threads.submit(run_values, pool).result(60) == expected
        finally:
            may_finish.set()
        assert building.result() == expected


def test_a_pipeline_is_dropped_only_after_its_idle_time():
    pool, builds = PipelinePool(DeviceConfig(1)), []

    def define(nodes):
        builds.append(None)
        return add_one(nodes)

    expected = run_values(pool, define)
    drop_idle_pipelines(3600)
    assert run_values(pool, define) == expected
    assert len(builds) == 1
    assert drop_idle_pipelines(0)
    assert not drop_idle_pipelines(0)
    assert run_values(pool, define) == expected
    assert len(builds) == 2


@pytest.mark.slow
def test_a_pipeline_keeps_no_decoded_pixels():
    command = [sys.executable, "-c", DECODE_LARGE_IMAGES]
    growth = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert growth < 3000 * 4000 * 3 / 2
