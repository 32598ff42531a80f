import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from feedline_loader.engines.cpu import _kernel

PILLOW_FILTERS = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
FILTERS = [*PILLOW_FILTERS, "bilinear_opencv"]
SCALE = np.float32([0.0171, 0.0175, -0.0174])
SHIFT = np.float32([-2.118, -2.036, 1.804])

both_backends = pytest.mark.parametrize("portable", [False, True], ids=["fastest", "portable"])


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def resample(sources, boxes, flips, outputs, filter, scale, shift, planar=False, **options):
    """Each window is the whole source. Bit 0 of a flip is horizontal, and bit 1 vertical."""
    windows = np.int64([(0, 0, *source.shape[:2]) for source in sources]).reshape(-1, 4)
    boxes, flips = np.float64(boxes).reshape(-1, 4), np.int64(flips)[:, None] & [2, 1] > 0
    _kernel.resample(
        sources, windows, boxes, flips, outputs, filter, scale, shift, planar, **options
    )


def resized(source, box, size, filter="bilinear", *, flip=0, **options):
    output = np.empty((*size, source.shape[2]), np.uint8)
    ones = np.ones(source.shape[2])
    resample([source], [box], [flip], [output], filter, ones, ones, **options)
    return output


def by_pillow(source, box, size, filter="bilinear"):
    """One axis at a time, because Pillow 13 takes the vertical pass first for some shapes."""
    top, left, bottom, right = box
    image = Image.fromarray(source[..., 0] if source.shape[2] == 1 else source)
    method = PILLOW_FILTERS[filter]
    image = image.resize((size[1], image.height), method, (left, 0, right, image.height))
    image = image.resize(size[::-1], method, (0, top, size[1], bottom))
    return np.asarray(image).reshape(*size, -1)


def random_cases(count):
    random = np.random.default_rng(1)
    for seed in range(count):
        height, width, *size = random.integers(1, 90, 4).tolist()
        top, bottom = np.sort(random.uniform(0, height, 2))
        left, right = np.sort(random.uniform(0, width, 2))
        box = (top, left, bottom, right) if seed % 3 else (0, 0, height, width)
        yield noise(height, width, 3 if seed % 4 else 1, seed), box, tuple(size)


@both_backends
@pytest.mark.parametrize("filter", PILLOW_FILTERS)
def test_results_equal_pillows_byte_for_byte(filter, portable):
    extremes = [
        (noise(700, 900), (0, 0, 700, 900), (35, 41)),
        (noise(40, 9000), (0, 0, 40, 9000), (3, 2)),
        (noise(5, 4), (0.5, 1, 4, 3.25), (224, 224)),
        (noise(60, 60) // 128 * 255, (0, 0, 60, 60), (97, 83)),
        (noise(60, 60), (3, 4.5, 43, 44.5), (40, 40)),
    ]
    for source, box, size in [*extremes, *random_cases(150)]:
        actual = resized(source, box, size, filter, portable=portable)
        np.testing.assert_array_equal(actual, by_pillow(source, box, size, filter))


def test_bilinear_is_within_a_level_of_pillow_in_either_order_of_passes():
    for source, (top, left, bottom, right), size in random_cases(150):
        image = Image.fromarray(source[..., 0])
        expected = image.resize(size[::-1], Image.BILINEAR, (left, top, right, bottom))
        actual = resized(source, (top, left, bottom, right), size)[..., 0]
        assert np.abs(actual.astype(int) - np.asarray(expected)).max() <= 1


def interpolated(values, begin, end, size):
    centres = begin + (np.arange(size) + 0.5) * (end - begin) / size - 0.5
    return np.apply_along_axis(lambda v: np.interp(centres, np.arange(len(v)), v), 0, values)


@both_backends
def test_opencv_filter_interpolates_two_taps_without_bias(portable):
    for source, box, size in [(noise(128, 128), (0, 0, 128, 128), (64, 64)), *random_cases(20)]:
        rows = interpolated(source, box[0], box[2], size[0])
        exact = interpolated(rows.swapaxes(0, 1), box[1], box[3], size[1]).swapaxes(0, 1)
        error = resized(source, box, size, "bilinear_opencv", portable=portable) - exact
        assert np.abs(error).max() <= 1
        assert error.size < 10_000 or abs(error.mean()) < 0.05


@both_backends
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
@pytest.mark.parametrize("planar", [False, True], ids=["interleaved", "planar"])
@pytest.mark.parametrize("channels", [1, 3])
def test_flips_layouts_and_normalization_match_numpy(channels, planar, dtype, portable):
    source, scale, shift = noise(70, 90, channels), SCALE[:channels], SHIFT[:channels]
    boxes, flips, outputs, expected = [], [], [], []
    for height, width in [(1, 1), (3, 5), (9, 16), (37, 53), (64, 64)]:
        for box in [(2, 3, 2 + height, 3 + width), (1.5, 2.25, 66, 80.5)]:
            for flip in range(4):
                pixels = by_pillow(source, box, (height, width))
                pixels = pixels[:: -1 if flip & 2 else 1, :: -1 if flip & 1 else 1]
                if dtype != np.uint8:
                    pixels = (pixels.astype(np.float32) * scale + shift).astype(dtype)
                expected.append(pixels.transpose(2, 0, 1) if planar else pixels)
                outputs.append(np.empty(expected[-1].shape, dtype))
                boxes.append(box)
                flips.append(flip)
    sources = [source] * len(boxes)
    resample(sources, boxes, flips, outputs, "bilinear", scale, shift, planar, portable=portable)
    assert [array.tobytes() for array in outputs] == [array.tobytes() for array in expected]


@both_backends
@pytest.mark.parametrize("scale", [2**-25, -(2**-25), 3e-7, 1 + 2**-11, 257.0, -1e38, 0.0])
def test_float16_rounds_ties_subnormals_and_overflow_as_numpy_does(scale, portable):
    source = np.arange(256, dtype=np.uint8).reshape(1, 256, 1)
    output = np.empty(source.shape, np.float16)
    resample([source], [(0, 0, 1, 256)], [0], [output], "nearest", [scale], [0], portable=portable)
    with np.errstate(over="ignore"):
        expected = (source * np.float32(scale) + np.float32(0)).astype(np.float16)
    assert output.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_output_at_any_address_is_filled_and_its_neighbours_are_kept(dtype):
    source = noise(21, 35)
    expected = (source * SCALE + SHIFT).astype(dtype).tobytes()
    for offset in range(64):
        memory = bytearray(b"\xaa" * (offset + len(expected) + 64))
        outputs = np.ndarray((1, *source.shape), dtype, memory, offset)
        resample([source], [(0, 0, 21, 35)], [0], outputs, "bilinear", SCALE, SHIFT)
        assert memory == b"\xaa" * offset + expected + b"\xaa" * 64


@pytest.mark.parametrize("planar", [False, True], ids=["interleaved", "planar"])
@pytest.mark.parametrize("width", [31, 32, 33, 63, 64, 65, 224])
def test_a_stacked_uint8_output_is_filled_whether_or_not_it_is_aligned(width, planar):
    """Streaming stores write the strips that are whole cache lines. AVX2 arranges 32 pixels."""
    source, flips = noise(40, 230), range(4)
    for box in [(2, 3, 37, 3 + width), (0.5, 0, 40, 229)]:
        pixels = by_pillow(source, box, (35, width))
        expected = np.array([pixels, pixels[:, ::-1], pixels[::-1], pixels[::-1, ::-1]])
        expected = expected.transpose(0, 3, 1, 2) if planar else expected
        for offset in (64, 65, 96):
            memory = mmap.mmap(-1, offset + expected.size + 64)
            outputs = np.ndarray(expected.shape, np.uint8, memory, offset)
            resample([source] * 4, [box] * 4, flips, outputs, "bilinear", SCALE, SHIFT, planar)
            assert memory[:] == bytes(offset) + expected.tobytes() + bytes(64)


@both_backends
@pytest.mark.parametrize("size", [(20, 30), (33, 17)], ids=["crop", "resize"])
def test_views_with_any_row_stride_read_as_their_copies(size, portable):
    image = noise(80, 80)
    repeated = np.broadcast_to(image[0, :30], (20, 30, 3))
    for view in [image[5:25, 7:37], image[60:20:-2, 50:], repeated]:
        actual = resized(view, (0, 0, 20, 30), size, portable=portable)
        np.testing.assert_array_equal(actual, by_pillow(view.copy(), (0, 0, 20, 30), size))


@pytest.mark.parametrize("filter", FILTERS)
def test_reads_nothing_beyond_a_source_that_borders_unmapped_pages(filter):
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    memory[:] = 77
    for guard in (memory, memory[2 * page :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), page, 0) == 0
    for width in range(1, 40):
        for start in (page, 2 * page - 9 * width):
            source = memory[start : start + 9 * width].reshape(3, width, 3)
            for size in [(3, width), (7, 19)]:
                assert (resized(source, (0, 0, 3, width), size, filter, flip=3) == 77).all()


@pytest.mark.parametrize("filter", FILTERS)
def test_rounding_error_beyond_the_source_is_cut_off(filter):
    source = noise(30, 40)
    actual = resized(source, (-1e-9, -1e-4, 30.0001, 40 + 1e-9), (17, 55), filter)
    np.testing.assert_array_equal(actual, resized(source, (0, 0, 30, 40), (17, 55), filter))


def test_stacked_sources_are_read_only_inside_their_windows():
    sources = noise(3 * 40, 50).reshape(3, 40, 50, 3)[::-1]
    windows = np.int64([(5, 7, 30, 41), (0, 0, 40, 50), (20, 10, 99, 99)])
    boxes = np.float64([(5, 7, 30, 41), (3.5, 2, 31, 44), (21, 10.25, 40, 50)])
    outputs = np.zeros((6, 9, 11, 3), np.uint8)
    _kernel.resample(sources, windows, boxes, None, outputs[::2], "bicubic", SCALE, SHIFT, False)
    assert not outputs[1::2].any()
    for source, window, box, output in zip(sources, windows, boxes, outputs[::2], strict=True):
        top, left, bottom, right = window
        part, box_in_part = source[top:bottom, left:right], box - (top, left, top, left)
        np.testing.assert_array_equal(output, by_pillow(part, box_in_part, (9, 11), "bicubic"))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_equals_numpys_wherever_the_box_lies(mode):
    random = np.random.default_rng(2)
    fill = {"constant_values": 77} if mode == "constant" else {}
    for seed in range(300):
        source = noise(*random.integers(1, 25, 2), 3 if seed % 4 else 1, seed)
        padded = np.pad(source, [(60, 60), (60, 60), (0, 0)], mode, **fill)
        (top, left), (height, width) = random.integers(-30, 30, 2), random.integers(1, 30, 2)
        box = (top, left, top + height, left + width)
        actual = resized(source, box, (height, width), flip=3, padding=mode, fill=77)
        expected = padded[top + 60 :, left + 60 :][:height, :width]
        np.testing.assert_array_equal(actual, expected[::-1, ::-1])


@pytest.mark.parametrize("box", [(0.5, 0, 4.5, 4), (0, 0, 8, 8), (1e18, 0, 1e18, 4), [np.nan] * 4])
def test_padding_refuses_a_box_that_is_not_a_plain_crop(box):
    with pytest.raises(ValueError, match="whole pixels"):
        resized(noise(8, 8), box, (4, 4), padding="edge")


def test_threads_do_not_disturb_each_other():
    cases = list(random_cases(100)) * 5
    with ThreadPoolExecutor(4) as pool:
        for actual, case in zip(pool.map(lambda case: resized(*case), cases), cases, strict=True):
            np.testing.assert_array_equal(actual, by_pillow(*case))


def test_empty_batch_is_accepted():
    empty = np.empty((0, 4, 4, 3), np.uint8)
    windows, boxes = np.empty((0, 4), np.int64), np.empty((0, 4))
    result = _kernel.resample([], windows, boxes, None, empty, "bilinear", SCALE, SHIFT, True)
    skipped, (decode_seconds, _) = result
    assert (skipped, decode_seconds) == ([], 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sources", noise(8, 8, 4)),
        ("sources", noise(8, 8, 1)),
        ("sources", noise(0, 8)),
        ("sources", noise(8, 8)[..., 0]),
        ("sources", noise(8, 8).astype(np.int8)),
        ("sources", noise(8, 16)[:, ::2]),
        ("sources", noise(8, 8)[..., ::-1]),
        ("outputs", np.zeros((4, 4, 3), np.float32)),
        ("outputs", np.zeros((3, 0, 4), np.float32)),
        ("outputs", np.zeros((3, 4), np.float32)),
        ("outputs", np.zeros((3, 4, 4), np.float64)),
        ("outputs", np.zeros((3, 4, 4), np.dtype(np.float32).newbyteorder())),
        ("outputs", np.zeros((3, 4, 8), np.float32)[..., ::2]),
        ("outputs", np.frombuffer(bytes(48), np.uint8).reshape(3, 4, 4)),
        ("outputs", []),
        ("boxes", np.float64([[0, 0, 8, 8], [0, 0, 9, 8]])),
        ("boxes", np.float64([[0, 0, 8, 8], [0, -1, 8, 8]])),
        ("boxes", np.float64([[0, 0, 8, 8], [4, 0, 4, 8]])),
        ("boxes", np.float64([[0, 0, 8, 8], [0, np.nan, 8, 8]])),
        ("boxes", np.float64([[0, 0, 8, 8]])),
        ("boxes", np.float32([[0, 0, 8, 8]] * 2)),
        ("windows", np.int64([[0, 0, 8, 8], [-1, 0, 8, 8]])),
        ("windows", np.int64([[0, 0, 8, 8], [0, 8, 8, 9]])),
        ("windows", np.int64([[0, 0, 8, 8], [3, 0, 3, 8]])),
        ("windows", np.int32([[0, 0, 8, 8]] * 2)),
        ("flips", np.zeros(2, bool)),
        ("flips", np.zeros((1, 2), bool)),
        ("flips", np.zeros((2, 2), np.int64)),
        ("padding", "wrap"),
        ("filter", "lanczos"),
        ("scale", [1.0, 1.0]),
        ("shift", [1.0]),
        ("scale", [1.0, 1.0, 1e39]),
        ("shift", [0.0, 0.0, np.nan]),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(name, value):
    outputs = np.zeros((2, 3, 4, 4), np.float32)
    arguments = {
        "sources": [noise(8, 8)] * 2,
        "boxes": np.float64([[0, 0, 8, 8]] * 2),
        "windows": np.int64([[0, 0, 8, 8]] * 2),
        "flips": None,
        "outputs": outputs,
        "filter": "bilinear",
        "scale": SCALE,
        "shift": SHIFT,
    }
    is_one_image = name in ("sources", "outputs") and isinstance(value, np.ndarray)
    arguments[name] = [arguments[name][0], value] if is_one_image else value
    with pytest.raises(ValueError, match=f"^{name}"):
        _kernel.resample(**arguments, planar=True)
    assert not outputs.any()
