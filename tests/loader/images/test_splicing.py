import io

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from feedline import ops
from feedline_loader.engines.cpu import libjpeg
from feedline_loader.engines.cpu.transform import KernelPass, resample_to_uint8
from feedline_loader.engines.dali.decoding import decode_windows
from feedline_loader.engines.dali.pipelines import DeviceConfig, PipelinePool
from feedline_loader.images.inspection import inspect_image
from feedline_loader.images.splicing import Outcome, scan, splice
from feedline_loader.planning.steps import OutputFormat, Resample
from feedline_protocol.errors import SampleError
from support.images import encoded, picture
from support.in_process import ENGINES, crop_job, run_job
from support.jpegs import random_jpeg, random_window, turned

PHOTO = picture(0, 300, 400)
JPEG = encoded(PHOTO, quality=90)
RESTARTS = encoded(PHOTO, quality=90, restart_marker_rows=1)
MIDDLE = len(JPEG) // 2


def assert_engines_match_an_ordinary_decode(job):
    windows, pool = job.window_to_decode(), PipelinePool(DeviceConfig(1))
    step = job.views[""].first_resample.relative_to(windows[:, :2])
    expected = step.crop_to_window(decode_windows(pool, job.decode, job.images, windows))
    for engine in ENGINES:
        for row, image in enumerate(run_job(engine, job)):
            assert np.array_equal(image, expected[row]), (engine, row, job.sizes[row], windows[row])


@pytest.mark.parametrize(
    ("seed", "op"), list(enumerate([ops.Decode(), ops.Decode(exif=False), ops.Decode(1)]))
)
def test_a_spliced_crop_has_the_pixels_of_an_ordinary_decode(seed, op):
    random = np.random.default_rng(seed)
    files = [random_jpeg(random) for _ in range(150)] * 4
    job = crop_job(files, lambda size: random_window(random, size), op)
    assert_engines_match_an_ordinary_decode(job)

    points, outcomes, _ = scan(files)
    assert set(outcomes) == {Outcome.INTACT}
    spliced = splice(files, points, job.sizes, job.window_to_decode(), op.exif).files
    assert sum(new is not old for new, old in zip(spliced, files, strict=True)) > len(files) / 2


@pytest.mark.parametrize("jpeg", [JPEG, RESTARTS, encoded(PHOTO, optimize=True)])
@pytest.mark.parametrize("corner", [(0, 0), (0, 300), (200, 0), (200, 300), (101, 150)])
def test_a_spliced_file_is_a_valid_jpeg_of_little_more_than_the_crop(jpeg, corner):
    window = np.array([[*corner, corner[0] + 100, corner[1] + 100]])
    (file,), kept = splice([jpeg], scan([jpeg]).entry_points, [300, 400], window, True)
    pixels = simplejpeg.decode_jpeg(file, strict=True)
    assert max(pixels.shape) <= 100 + 16 + 4
    assert pixels.shape[:2] == tuple(kept[0, 2:] - kept[0, :2])
    assert len(file) < len(jpeg) / 6


def test_the_kernel_decodes_baseline_jpegs_and_skips_other_files():
    narrow, progressive = encoded(PHOTO.resize((399, 300))), encoded(PHOTO, progressive=True)
    files = [
        JPEG,
        turned(JPEG, 3),
        narrow,
        progressive,
        encoded(PHOTO, "PNG"),
        JPEG,
        JPEG[:100],
        RESTARTS,
    ]
    points = list(scan(files).entry_points)
    points[5], points[6] = points[5][8:], b""
    whole = KernelPass(Resample.whole(np.array([[300, 400]] * len(files))))
    output = np.zeros((len(files), 300, 400, 3), np.uint8)
    skipped, _ = libjpeg.decode_and_resample(
        files, points, True, whole, OutputFormat.uint8(3), output
    )
    # This fails if Pillow's wheels stop linking libjpeg-turbo as a shared library.
    assert skipped == [2, 3, 4, 5, 6]
    assert not output[skipped].any()
    assert np.array_equal(output[1], output[0][::-1, ::-1])
    assert np.array_equal(output[[0, 7]], [simplejpeg.decode_jpeg(JPEG)] * 2)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("exif", [True, False])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_kernel_turns_a_jpeg_upright_itself(orientation, exif, mode):
    file = turned(encoded(PHOTO.convert(mode), quality=90), orientation)
    image = Image.open(io.BytesIO(file))
    whole = np.atleast_3d(ImageOps.exif_transpose(image) if exif else image)
    windows = np.array([[0, 0, *whole.shape[:2]], [37, 101, 150, 290]])
    crop = Resample(windows, windows.astype(float), windows[:, 2:] - windows[:, :2])
    expected, uint8 = crop.crop_to_window([whole] * 2), OutputFormat.uint8(whole.shape[2])
    output = [np.zeros(each.shape, np.uint8) for each in expected]
    files, points = [file] * 2, scan([file] * 2).entry_points
    skipped, _ = libjpeg.decode_and_resample(files, points, exif, KernelPass(crop), uint8, output)
    assert skipped == []
    assert all(map(np.array_equal, output, expected))


@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic", "bilinear_opencv"])
def test_the_kernel_resizes_a_jpeg_as_it_does_the_decoded_image(filter):
    """It decodes only what the filter reads, which may be a small part of the window."""
    random = np.random.default_rng(0)
    files = [random_jpeg(random) for _ in range(100)]
    images = [
        np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))
        for file in files
    ]
    whole = Resample.whole(np.array([image.shape[:2] for image in images]))
    corners = np.sort(random.random((len(files), 2, 2)), axis=1) * whole.size[:, None]
    sizes, flips = random.integers(1, 60, whole.size.shape), random.random(whole.size.shape) < 0.5
    step = KernelPass(Resample(whole.window, corners.reshape(-1, 4), sizes, filter, flips))
    output = [np.zeros((*size, 3), np.uint8) for size in sizes]
    points, uint8 = scan(files).entry_points, OutputFormat.uint8(3)
    assert libjpeg.decode_and_resample(files, points, True, step, uint8, output)[0] == []
    assert all(map(np.array_equal, output, resample_to_uint8(images, step.step)))


def test_dali_decodes_the_crops_if_pillow_lacks_libjpeg_turbo(monkeypatch):
    monkeypatch.setattr(libjpeg, "IS_AVAILABLE", False)
    job = crop_job([JPEG, RESTARTS], lambda size: (99, 77, 222, 333), ops.Decode())
    assert_engines_match_an_ordinary_decode(job)


def without_an_interval(jpeg):
    return jpeg[: jpeg.index(b"\xff\xd2")] + jpeg[jpeg.index(b"\xff\xd3") :]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (JPEG[:MIDDLE] + b"\xff\xd9", "ends before"),
        (JPEG[:MIDDLE] + b"\xff\xd9" + JPEG[MIDDLE:], "ends before"),
        (JPEG[:MIDDLE] + JPEG[MIDDLE + 3000 :], "ends before|invalid code"),
        (JPEG[:MIDDLE] + b"\xff\x00" * 8 + JPEG[MIDDLE:], "invalid code"),
        (without_an_interval(RESTARTS), "ends before"),
        (JPEG.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xf0"), "Huffman"),
        (JPEG.replace(b"\x00\x1f\x00\x00\x01\x05", b"\x00\x1f\x00\x03\x01\x02"), "Huffman"),
        (encoded(PHOTO.resize((32, 32)))[:-300] + b"\xff\xd9", "ends before"),
    ],
    ids=range(8),
)
def test_damage_is_found_by_the_scan_and_by_check(data, reason):
    with pytest.raises(SampleError, match=f"damaged JPEG: .*({reason})") as caught:
        inspect_image(data, 10**8)
    assert scan([JPEG, data]).errors() == {1: str(caught.value)}


def test_irregular_files_that_decode_are_not_called_damaged():
    files = [
        JPEG[:-2] + bytes(40) + b"\xff\xd9",
        JPEG[:-2] + b"\xff\xff\xff\xd9",
        JPEG[:-4] + b"\xff\xd9",
        JPEG[:MIDDLE] + JPEG[MIDDLE:].replace(b"\xff\0", b"\xff\xff\0"),
        JPEG + encoded(picture(1)),
        JPEG.replace(b"\x00\x3f\x00", b"\x00\x00\x00", 1),
        RESTARTS[:-2] + b"\xff\xd2\xff\xd9",
        RESTARTS.replace(b"\xff\xd1", b"\0\0\xff\xd1"),
        RESTARTS.replace(b"\xff\xd1", b"\xff\xff\xd1"),
        encoded(PHOTO, progressive=True),
        encoded(PHOTO, "PNG"),
    ]
    assert not scan(files).errors()
    job = crop_job(files, lambda size: (150, 200, *size), ops.Decode())
    assert_engines_match_an_ordinary_decode(job)
