"""The C extension against the Python readers and Pillow, on whole and mutated files."""

import io
import os
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from feedline_loader.images import prepare as module
from feedline_loader.images._headers import prepare_passthrough
from feedline_loader.limits import DataLimits
from feedline_loader.storage.roots import Roots
from feedline_loader.storage.spans import read_spans

from .forms import FLAWED_METADATA, all_forms, passthrough_forms, png_chunk

pytestmark = FLAWED_METADATA

EXAMPLES = int(os.environ.get("FEEDLINE_FUZZ_EXAMPLES", "1000"))
MAX_PIXELS = 10**6


@st.composite
def mutated_files(draw):
    data = bytearray(all_forms()[draw(st.sampled_from(sorted(all_forms())))])
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, 250) | st.integers(0, len(data)))
        patch = draw(st.binary(max_size=4) | st.sampled_from([b"\0", b"\xff", b"\xff\xd9"]))
        data[start : start + draw(st.sampled_from([len(patch)] * 4 + [0, len(data)]))] = patch
    return bytes(data)


def native_size(data, exif=True):
    sizes = np.zeros((1, 2), np.int64)
    # An array has no spare byte at its end, so AddressSanitizer sees the smallest overrun.
    exact = np.frombuffer(data, np.uint8).copy()
    prepare_passthrough((exact,), sizes, False, exif, MAX_PIXELS)
    return tuple(sizes[0]) if sizes.any() else None


def assert_same_without_the_extension(blobs, channels, exif):
    options = {"channels": channels, "exif": exif, "max_pixels": MAX_PIXELS}
    fast = module.prepare(blobs, **options)
    with patch.object(module, "HAS_EXTENSION", False):
        slow = module.prepare(blobs, **options)
    assert (fast.blobs, fast.errors) == (slow.blobs, slow.errors)
    assert fast.sizes.tolist() == slow.sizes.tolist()


def test_passthrough_files_never_reach_python():
    assert [name for name, data in passthrough_forms().items() if not native_size(data)] == []


@pytest.mark.parametrize("name", ["png gamma", "png srgb", "png palette alpha", "png colour key"])
def test_a_png_with_optional_chunks_never_reaches_python(name):
    assert native_size(all_forms()[name])
    assert_same_without_the_extension([all_forms()[name] + png_chunk(b"tEXt", b"after")], 3, True)


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize("exif", [True, False])
def test_results_are_the_same_without_the_extension(channels, exif):
    assert_same_without_the_extension(list(all_forms().values()), channels, exif)


@settings(derandomize=True, deadline=None, max_examples=EXAMPLES, database=None)
@given(mutated_files(), st.sampled_from([3, 1]), st.booleans())
def test_mutated_files_give_the_same_result_without_the_extension(data, channels, exif):
    assert_same_without_the_extension([data], channels, exif)


@settings(derandomize=True, deadline=None, max_examples=EXAMPLES, database=None)
@given(mutated_files())
def test_a_size_read_from_a_mutated_file_is_pillows(data):
    size = native_size(data)
    if size is None:
        return
    try:
        image = Image.open(io.BytesIO(data))
    except (OSError, ValueError):
        return  # Damage in a table or a checksum is detected later, by the decoder.
    turned = image.format != "PNG" and image.getexif().get(274) in (5, 6, 7, 8)
    assert size == (image.size if turned else image.size[::-1])


def test_a_header_cut_at_any_byte_is_left_to_python():
    jpeg, png = passthrough_forms()["jpeg turned 6"], passthrough_forms()["png 1x1"]
    cuts = [jpeg[:length] + b"\xff\xd9" for length in range(jpeg.index(b"\xff\xda") + 14)]
    cuts += [png[:length] for length in range(len(png))]
    assert not any(native_size(cut) for cut in cuts)


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match=r"\[2, 2\]"):
        prepare_passthrough((b"", b""), np.zeros((1, 2), np.int64), False, True, 1)
    with pytest.raises(TypeError):
        prepare_passthrough(("text",), np.zeros((1, 2), np.int64), False, True, 1)


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize("exif", [True, False])
def test_a_size_found_while_reading_holds_for_any_options(tmp_path, channels, exif):
    blobs = list(all_forms().values())
    paths = [tmp_path / str(number) for number in range(len(blobs))]
    for path, blob in zip(paths, blobs, strict=True):
        path.write_bytes(blob)
    rows = read_spans(list(map(bytes, paths)), Roots([tmp_path]), DataLimits(), capacity=1 << 24)
    (sizes,) = rows.image_sizes
    known = [blob for blob, size in zip(blobs, sizes, strict=True) if size.any()]
    assert {passthrough_forms()["jpeg 420"], passthrough_forms()["png"]} <= set(known)
    sizes, options = sizes[sizes.any(axis=1)], {"channels": channels, "exif": exif}
    for max_pixels in (MAX_PIXELS, 1):
        expected = module.prepare(known, max_pixels=max_pixels, **options)
        found = module.prepare(known, max_pixels=max_pixels, known_sizes=sizes, **options)
        assert (found.blobs, found.errors) == (expected.blobs, expected.errors)
        assert found.sizes.tolist() == expected.sizes.tolist()
