"""The GPU engine's own code, run on the CPU with a fake driver. Nothing here shows a GPU result."""

import ctypes
import itertools
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import distributions
from unittest.mock import patch

import numpy as np
import pytest
from nvidia.dali import Pipeline, fn

from feedline import ops, presets
from feedline_loader.batch.bad_samples import RecoveringRunner
from feedline_loader.engines.base import GpuLost
from feedline_loader.engines.dali import nvjpeg
from feedline_loader.engines.dali.engine import DaliEngine
from feedline_loader.engines.dali.pipelines import DeviceConfig, drop_idle_pipelines
from feedline_loader.images.prepare import prepare
from feedline_loader.planning.field import FieldPlan
from feedline_loader.planning.steps import ImageJob
from feedline_loader.row_errors import BadRows
from feedline_protocol.errors import ServerError
from feedline_server.shared_memory.pool import BatchAllocator, SharedMemoryBudget, SlotPool
from support.fake_gpu import ILLEGAL_ADDRESS, OUT_OF_MEMORY, install_fake_gpu
from support.images import encoded, picture
from support.in_process import crop_job, draws_for
from support.jpegs import padded, turned

JPEGS = [padded(encoded(picture(seed, 120 + seed, 200 - seed))) for seed in range(6)]
PNG = encoded(picture(0, 40, 50), "PNG")
DAMAGED_PNG = PNG[:300] + bytes(200) + PNG[500:]
TRAIN = presets.imagenet_train("x", batch_size=6, size=64)


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    return install_fake_gpu(monkeypatch)


@pytest.fixture
def builds():
    """Every pipeline that is built during the test."""
    built, build = [], Pipeline.build

    def record(pipeline):
        if not pipeline._built:
            built.append(pipeline)
        build(pipeline)

    with patch.object(Pipeline, "build", record):
        yield built


def gpu_engine(threads=1, **options):
    return DaliEngine(DeviceConfig(threads, gpu=0, **options))


def job_for(recipe, files=JPEGS):
    sizes = prepare(files, channels=3, exif=True, max_pixels=10**8).sizes
    fields = [field for field in map(FieldPlan, recipe.fields) if field.decode_op]
    views = {field.name: field.plan(sizes, draws_for(len(files))).view() for field in fields}
    return ImageJob(files, fields[0].decode_op, views, sizes)


def run(runner, job, allocate=np.empty):
    outputs = {name: view.allocate(allocate) for name, view in job.views.items()}
    runner(job, outputs)
    return outputs


def on_cpu(job):
    return run(DaliEngine(DeviceConfig(1)).new_runner(), job)


def size_hint_of(pipeline):
    (hints,) = [op._op._init_args for op in pipeline._ops if "decoders" in op._op.schema.Name()]
    return hints["preallocate_height_hint"], hints["preallocate_width_hint"]


def slot_pool():
    return SlotPool(SharedMemoryBudget(1 << 30), channel=None)


def failing(method, error, times=None):
    """Make a method of the engine's pipelines raise. The probe's, for one image, still works."""
    real, count = getattr(Pipeline, method), itertools.count()

    def fail(pipeline, **inputs):
        if pipeline.max_batch_size > 1 and (times is None or next(count) < times):
            raise error
        return real(pipeline, **inputs)

    return patch.object(Pipeline, method, fail)


@pytest.mark.parametrize("switches", list(itertools.product([True, False], repeat=3)))
def test_no_optimization_changes_a_pixel(driver, switches):
    options = dict(zip(["decodes_crops", "splices", "registers_slots"], switches, strict=True))
    job = job_for(TRAIN, [*JPEGS[:4], turned(JPEGS[4], 6), PNG])
    outputs = run(gpu_engine(**options).new_runner(), job, BatchAllocator(slot_pool()).allocate)
    np.testing.assert_equal(outputs, on_cpu(job))
    assert bool(driver.registered) == bool(driver.copies) == options["registers_slots"]


@pytest.mark.parametrize(
    ("recipe", "max_inputs"),
    [
        (presets.simclr("x", batch_size=6, size=32), 10),
        (presets.imagenet_train("x", batch_size=6, size=32, augment="randaugment"), 14),
    ],
)
def test_many_parameters_are_packed_into_few_inputs_and_change_no_pixel(recipe, max_inputs):
    job = job_for(recipe)
    with patch.object(fn, "external_source", wraps=fn.external_source) as sources:
        expected = on_cpu(job)
        unpacked = sources.call_count
        runner = gpu_engine().new_runner()
        sources.reset_mock()
        np.testing.assert_equal(run(runner, job), expected)
    probe_inputs = 3
    assert sources.call_count - probe_inputs <= max_inputs < unpacked / 2


@pytest.mark.parametrize(
    ("version", "decodes_crops"),
    [((12, 4), False), ((13, 1), False), ((13, 2), True), (None, False)],
)
def test_an_old_nvjpeg_decodes_whole_images_and_warns(monkeypatch, version, decodes_crops):
    monkeypatch.setattr(nvjpeg, "nvjpeg_version", lambda: version)
    engine = gpu_engine()
    assert engine.config.decodes_crops == decodes_crops
    assert ("needs nvJPEG 13.2" in "".join(engine.warnings)) != decodes_crops
    assert not gpu_engine(decodes_crops=False).warnings
    assert DaliEngine(DeviceConfig(1)).config.decodes_crops


def test_the_version_of_nvjpeg_is_that_of_its_wheel():
    (wheel,) = {
        d.version for d in distributions() if d.name in ("nvidia-nvjpeg", "nvidia-nvjpeg-cu12")
    }
    assert nvjpeg.nvjpeg_version() == tuple(map(int, wheel.split(".")[:2]))


@pytest.mark.parametrize(("threads", "each"), [(1, 1), (12, 4), (128, 8)])
def test_threads_are_divided_among_pipelines_and_capped(builds, threads, each):
    run(gpu_engine(threads).new_runner(), job_for(TRAIN))
    assert builds[-1].num_threads == each


def test_the_size_hint_is_the_largest_image_seen_up_to_a_limit(builds):
    runner, panorama = gpu_engine().new_runner(), encoded(picture(0, 16, 5000))
    for files, expected in [(JPEGS, (125, 200)), ([panorama], (125, 4096))]:
        drop_idle_pipelines(0)
        run(runner, job_for(TRAIN, files))
        assert size_hint_of(builds[-1]) == expected


def test_a_size_hint_that_does_not_fit_in_memory_is_left_out(builds):
    job = job_for(TRAIN)
    with failing("build", MemoryError("Can't allocate 64 bytes on device 0."), times=1):
        outputs = run(gpu_engine().new_runner(), job)
    assert size_hint_of(builds[-1]) == (0, 0)
    np.testing.assert_equal(outputs, on_cpu(job))


def test_a_slot_is_registered_once_and_gets_one_copy_per_batch(driver):
    runner, job, pool = gpu_engine().new_runner(), job_for(TRAIN), slot_pool()
    for _ in range(3):
        allocator = BatchAllocator(pool)
        output = run(runner, job, allocator.allocate)["image"]
        pool.return_unused(allocator.slots)
    assert driver.calls.count("cuMemHostRegister_v2") == 1
    assert driver.copies == [(output.ctypes.data, output.nbytes, True)] * 3


@pytest.mark.parametrize("retire", [SlotPool.close, lambda pool: pool.retire_idle(-1)])
def test_a_slot_is_unregistered_after_its_last_use_and_before_it_is_unmapped(driver, retire):
    pool = slot_pool()
    allocator = BatchAllocator(pool)
    outputs = run(gpu_engine().new_runner(), job_for(TRAIN), allocator.allocate)
    allocator.free_unsent(batch_failed=True)
    retire(pool)
    assert driver.registered
    del outputs
    assert not driver.registered
    assert not driver.unregistered_too_late


def test_an_idle_slot_is_unregistered_before_its_pages_are_freed(driver):
    pool, first_bytes = slot_pool(), []
    allocator = BatchAllocator(pool)
    outputs = run(gpu_engine().new_runner(), job_for(TRAIN), allocator.allocate)
    expected = outputs.pop("image").tobytes()[:64]
    allocator.free_unsent(batch_failed=True)
    driver._cuMemHostUnregister = lambda address: first_bytes.append(ctypes.string_at(address, 64))
    pool.retire_idle(-1)
    assert first_bytes == [expected]


def test_any_array_over_a_mapping_counts_as_a_slot_as_in_the_start_up_check(driver):
    slot = np.frombuffer(mmap.mmap(-1, 1 << 20), np.uint8)
    run(gpu_engine().new_runner(), job_for(TRAIN), partial(np.ndarray, buffer=slot))
    assert driver.registered == {slot.ctypes.data: slot.nbytes}


def test_images_of_several_sizes_and_batches_in_several_chunks_are_copied(driver):
    ragged = crop_job(JPEGS, lambda size: (3, 5, *size), ops.Decode())
    np.testing.assert_equal(run(gpu_engine().new_runner(), ragged), on_cpu(ragged))
    assert not driver.registered
    job, engine = job_for(TRAIN), DaliEngine(DeviceConfig(1, gpu=0), decode_memory=1)
    outputs = run(engine.new_runner(), job, BatchAllocator(slot_pool()).allocate)
    np.testing.assert_equal(outputs, on_cpu(job))
    assert [is_registered for *_, is_registered in driver.copies] == [False] * 6 + [True] * 6


def test_an_output_of_the_wrong_shape_is_not_written_to(driver):
    with pytest.raises(ServerError, match="cannot be copied"):
        gpu_engine().new_runner()(job_for(TRAIN), {"image": np.empty((6, 3, 8, 8), np.float32)})
    assert not driver.copies


def test_if_registering_fails_the_copy_is_ordinary_with_one_warning(driver):
    driver.failures["cuMemHostRegister_v2"] = OUT_OF_MEMORY
    engine, job, pool = gpu_engine(), job_for(TRAIN), slot_pool()
    runner, expected = engine.new_runner(), on_cpu(job)
    for _ in range(2):
        np.testing.assert_equal(run(runner, job, BatchAllocator(pool).allocate), expected)
    assert "CUDA_ERROR_OUT_OF_MEMORY" in engine.late_warning
    assert driver.calls.count("cuMemHostRegister_v2") == 1


def test_the_next_batch_runs_on_the_same_pipeline_while_one_is_being_copied(driver, builds):
    runner, job = gpu_engine().new_runner(), job_for(TRAIN)
    expected, wait, is_copying = run(runner, job), driver._cuEventSynchronize, threading.Event()
    may_finish = threading.Event()

    def hold_the_first_copy(event):
        if not is_copying.is_set():
            is_copying.set()
            assert may_finish.wait(60)
        wait(event)

    builds.clear()
    driver._cuEventSynchronize = hold_the_first_copy
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(run, runner, job)
        assert is_copying.wait(60)
        np.testing.assert_equal(run(runner, job), expected)
        may_finish.set()
        np.testing.assert_equal(first.result(), expected)
    assert driver.calls.count("cuStreamCreate") == 2
    assert not builds


def test_a_damaged_image_builds_nothing_but_a_replacement_for_the_failed_pipeline(builds):
    runner, good = RecoveringRunner(gpu_engine()), job_for(TRAIN)
    expected = run(runner, good)
    builds.clear()
    with pytest.raises(BadRows) as bad:
        run(runner, job_for(TRAIN, [*JPEGS[:2], DAMAGED_PNG, *JPEGS[3:]]))
    assert list(bad.value.reasons) == [2]
    np.testing.assert_equal(run(runner, good), expected)
    assert len(builds) == 1


def test_the_probe_finds_every_damaged_image_in_one_pipeline(builds):
    job = job_for(TRAIN, [DAMAGED_PNG, PNG, DAMAGED_PNG, DAMAGED_PNG, JPEGS[0]])
    assert gpu_engine().find_undecodable_rows(job) == [0, 2, 3]
    assert len(builds) == 1


def test_a_probe_that_stays_broken_after_a_failure_blames_no_good_image():
    real, broken = Pipeline.run, []

    def stay_broken(pipeline, **inputs):
        if pipeline in broken:
            raise RuntimeError("Current pipeline object is no longer valid.")
        broken.append(pipeline)
        outputs = real(pipeline, **inputs)
        broken.pop()
        return outputs

    job = job_for(TRAIN, [DAMAGED_PNG, PNG, DAMAGED_PNG, PNG])
    with patch.object(Pipeline, "run", stay_broken):
        assert gpu_engine().find_undecodable_rows(job) == [0, 2]


@pytest.mark.parametrize("message", ["nvImageCodec failure: '#6'", "Failed to decode sample #0"])
def test_a_failure_on_images_that_the_cpu_decodes_is_blamed_on_the_gpu(builds, message):
    runner = RecoveringRunner(gpu_engine(splices=False))
    with failing("run", RuntimeError(message)), pytest.raises(ServerError, match="GPU failed"):
        run(runner, job_for(TRAIN))
    assert len(builds) <= 3


@pytest.mark.parametrize("method", ["build", "run"])
@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (MemoryError("Can't allocate 64 bytes on device 0."), ServerError, "Lower batch_size"),
        (RuntimeError("nvImageCodec failure: '#5'"), ServerError, "Lower batch_size"),
        (RuntimeError("nvImageCodec failure: '#15'"), ServerError, "Lower batch_size"),
        (RuntimeError("CUDA runtime API error cudaErrorIllegalAddress (700)"), GpuLost, "restart"),
        (RuntimeError("CUDA driver API error CUDA_ERROR_LAUNCH_FAILED (719)"), GpuLost, "restart"),
        (RuntimeError("CUDA runtime API error cudaErrorInvalidValue (1)"), ServerError, "doctor"),
        (RuntimeError("nvImageCodec failure: '#8'"), ServerError, "doctor"),
    ],
)
def test_each_fault_of_the_gpu_has_its_error(method, error, kind, words):
    with failing(method, error), pytest.raises(ServerError, match=words) as raised:
        run(RecoveringRunner(gpu_engine()), job_for(TRAIN))
    assert isinstance(raised.value, GpuLost) == (kind is GpuLost)


def test_a_lost_gpu_is_found_behind_an_error_that_names_an_image(driver):
    driver.failures["cuCtxSynchronize"] = ILLEGAL_ADDRESS
    with failing("run", RuntimeError("Failed to decode sample #0")), pytest.raises(GpuLost):
        run(RecoveringRunner(gpu_engine()), job_for(TRAIN))


@pytest.mark.parametrize("call", ["cuMemHostRegister_v2", "cuEventSynchronize"])
def test_a_gpu_that_is_lost_during_the_copy_is_reported(driver, call):
    driver.failures[call] = ILLEGAL_ADDRESS
    with pytest.raises(GpuLost):
        run(gpu_engine().new_runner(), job_for(TRAIN), BatchAllocator(slot_pool()).allocate)


def test_running_out_of_memory_frees_idle_pipelines_and_tries_again(builds):
    engine, job = gpu_engine(), job_for(TRAIN)
    training, validation = engine.new_runner(), engine.new_runner()
    expected = run(training, job)
    with failing("build", MemoryError("Can't allocate 64 bytes on device 0."), times=1):
        np.testing.assert_equal(run(validation, job), expected)
    builds.clear()
    run(training, job)
    assert len(builds) == 1
