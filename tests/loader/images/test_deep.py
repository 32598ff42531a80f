"""Deep, floating-point, many-band and transparent images, written by tifffile and Pillow."""

import io
import sys
import warnings
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from feedline import FeedlineWarning, Field, Loader, Recipe, RecipeError, ops, presets, sources
from feedline_loader.images.conversion import Conversion
from feedline_loader.images.pillow import configure_pillow, decode_mask
from feedline_loader.images.prepare import prepare
from feedline_protocol.errors import SampleError
from support.images import encoded, picture

RGB = np.asarray(picture(0, 20, 30))
GREY = RGB[..., 0]
BANDS = np.dstack([RGB, np.asarray(picture(1, 20, 30)), 255 - RGB[..., :2]])
ALPHA = BANDS[..., 3]
AS_BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def twelve_bits(levels):
    return np.rint(levels * (4095 / 255)).astype(np.uint16)


def unit(levels, dtype=np.float32):
    return (levels / 255).astype(dtype)


def png(values, **options):
    return encoded(Image.fromarray(values), "PNG", **options)


def decode(data, channels=3, exif=True, max_pixels=10**6, **options):
    """The pixels that DALI is given, and the warning."""
    images = prepare(
        [data],
        channels=channels,
        exif=exif,
        max_pixels=max_pixels,
        conversion=Conversion.of(ops.Decode(**options)),
    )
    if images.errors:
        raise SampleError(images.errors[0])
    image = Image.open(io.BytesIO(images.blobs[0])).convert("RGB" if channels == 3 else "L")
    assert images.sizes.tolist() == [[image.height, image.width]]
    return np.asarray(image), images.losses.get(0)


def as_rgb(levels):
    return np.broadcast_to(np.atleast_3d(levels), RGB.shape)


TWELVE, UNIT = (0, 4095), (0, 1)
NARROW = {
    "png grey": (png(twelve_bits(GREY)), TWELVE, GREY),
    "png colour": (imagecodecs.png_encode(twelve_bits(RGB)), TWELVE, RGB),
    "png grey alpha": (imagecodecs.png_encode(twelve_bits(BANDS[..., :2])), TWELVE, GREY),
    "pgm": (encoded(Image.fromarray(twelve_bits(GREY)), "PPM"), TWELVE, GREY),
    "ppm": (b"P6 30 20 65535\n" + twelve_bits(RGB).astype(">u2").tobytes(), TWELVE, RGB),
    "jpeg 2000": (encoded(Image.fromarray(twelve_bits(GREY)), "JPEG2000"), TWELVE, GREY),
    "tiff big-endian": (tiff(twelve_bits(GREY), byteorder=">"), TWELVE, GREY),
    "tiff colour lzw": (tiff(twelve_bits(RGB), compression="lzw", predictor=True), TWELVE, RGB),
    "tiff three grey bands": (tiff(twelve_bits(RGB), **AS_BANDS), TWELVE, RGB),
    "tiff planes": (
        tiff(twelve_bits(RGB).transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        TWELVE,
        RGB,
    ),
    "tiff signed": (tiff(GREY.astype(np.int16) * 8 - 1000), (-1000, 1040), GREY),
    "tiff 32 bits": (tiff(GREY.astype(np.uint32) << 24), (0, 255 << 24), GREY),
    "float by Pillow": (encoded(Image.fromarray(unit(GREY)), "TIFF"), UNIT, GREY),
    "float colour": (tiff(unit(RGB), compression="zlib", predictor=True, tile=(16, 16)), UNIT, RGB),
    "pfm": (encoded(Image.fromarray(unit(GREY)), "PPM"), UNIT, GREY),
    "float16": (tiff(unit(RGB, np.float16)), UNIT, RGB),
    "float64": (tiff(unit(GREY, np.float64) * 2 - 1, bigtiff=True), (-1, 1), GREY),
}


@pytest.mark.parametrize("name", NARROW)
def test_value_range_gives_the_pixels_and_its_absence_a_warning(name):
    data, value_range, expected = NARROW[name]
    pixels, loss = decode(data, value_range=value_range)
    assert np.array_equal(pixels, as_rgb(expected))
    assert loss is None
    assert "value_range" in decode(data)[1]


FULL = {
    "png": imagecodecs.png_encode(RGB.astype(np.uint16) * 257),
    "float levels": tiff(RGB.astype(np.float32)),
    "jpeg 2000 of 12 bits": imagecodecs.jpeg2k_encode(twelve_bits(RGB), level=0, bitspersample=12),
    "ppm of 12 bits": b"P6 30 20 4095\n" + twelve_bits(RGB).astype(">u2").tobytes(),
    "plain ppm": b"P3 30 20 4095\n" + " ".join(map(str, twelve_bits(RGB).ravel())).encode(),
    "rgb and more bands": tiff(BANDS, photometric="rgb", extrasamples=[0] * 5),
}


@pytest.mark.parametrize("name", FULL)
def test_values_that_fill_their_range_need_no_option(name):
    pixels, loss = decode(FULL[name])
    assert np.abs(pixels.astype(int) - RGB).max() <= 1
    assert loss is None


def test_the_warning_gives_the_values_and_the_effect():
    ramp = np.linspace(0, 1, 600, dtype=np.float32).reshape(20, 30)
    assert "float32 values run from 0 to 1, but 0 to 255" in decode(tiff(ramp))[1]
    assert "only 16 of 256 levels" in decode(png((ramp * 4095).astype(np.uint16)))[1]
    assert "74% of them are clipped" in decode(tiff(ramp * 1000))[1]
    assert "only 1 of 256 levels" in decode(tiff(ramp), value_range=(0, 4095))[1]
    assert decode(tiff(ramp), value_range=(0.4, 0.5))[1] is None
    assert decode(png((ramp > 0.5).astype(np.uint16) * 65535))[1] is None


def test_values_outside_the_range_are_clipped_and_8_bit_images_are_left_alone():
    values = np.array([[np.nan, -np.inf, -3e38, 0.25, 2, np.inf]], np.float32)
    assert decode(tiff(values), 1, value_range=UNIT)[0].tolist() == [[0, 0, 0, 64, 255, 255]]
    assert np.array_equal(decode(tiff(RGB), value_range=UNIT)[0], RGB)


def test_a_deep_tiff_keeps_its_orientation_and_its_polarity():
    turned = tiff(unit(RGB), extratags=[(274, "H", 1, 6)])
    assert np.array_equal(decode(turned, value_range=UNIT)[0], np.rot90(RGB, -1))
    assert np.array_equal(decode(turned, exif=False, value_range=UNIT)[0], RGB)
    negative = tiff(65535 - GREY.astype(np.uint16) * 257, photometric="miniswhite")
    assert np.array_equal(decode(negative, 1)[0], GREY)


EIGHT_BANDS = {
    "interleaved": tiff(BANDS, **AS_BANDS),
    "planes": tiff(unit(BANDS).transpose(2, 0, 1), photometric="minisblack", planarconfig=2),
    "a page for each row": tiff(unit(BANDS)),
}


@pytest.mark.parametrize("name", EIGHT_BANDS)
def test_many_bands_are_chosen_and_never_guessed(name):
    data = EIGHT_BANDS[name]
    with pytest.raises(SampleError, match=r"it has 8 bands.*Decode\(bands="):
        decode(data)
    with pytest.raises(SampleError, match="it has bands 0 to 7"):
        decode(data, bands=[8])
    assert np.array_equal(decode(data, bands=(7, 0, 3), value_range=UNIT)[0], BANDS[..., [7, 0, 3]])
    assert np.array_equal(decode(data, 1, bands=[4], value_range=UNIT)[0], BANDS[..., 4])


def test_bands_may_be_pages_or_the_channels_of_any_format():
    stack = tiff(BANDS.transpose(2, 0, 1))
    assert np.array_equal(decode(stack, 1)[0], GREY)
    assert np.array_equal(decode(stack, bands=(0, 1, 2))[0], RGB)
    assert np.array_equal(decode(png(BANDS[..., :4]), 1, bands=[3])[0], ALPHA)


def test_metadata_that_names_another_file_is_not_followed(tmp_path):
    tifffile.imwrite(tmp_path / "other.tif", 255 - GREY)
    planes = "".join(
        f'<TiffData FirstC="{index}" IFD="0" PlaneCount="1">{content}</TiffData>'
        for index, content in enumerate(["", f'<UUID FileName="{tmp_path}/other.tif">b</UUID>'])
    )
    ome = (
        '<?xml version="1.0"?><OME UUID="a"><Image><Pixels DimensionOrder="XYCZT" Type="uint8" '
        f'SizeX="30" SizeY="20" SizeC="2" SizeZ="1" SizeT="1">{planes}</Pixels></Image></OME>'
    )
    with pytest.raises(SampleError, match="it has bands 0 to 0"):
        decode(tiff(GREY, description=ome, metadata=None), bands=[1])


def test_a_tiff_that_cannot_be_read_gives_the_real_reason():
    with pytest.raises(SampleError, match="truncated TIFF"):
        decode(tiff(unit(RGB))[:-10])
    with pytest.raises(SampleError, match="complex64 values"):
        decode(tiff(GREY.astype(np.complex64)))
    with pytest.raises(SampleError, match="600 pixels, over the limit of 599"):
        decode(tiff(unit(RGB)), max_pixels=599)
    for data in EIGHT_BANDS.values():
        with pytest.raises(SampleError, match="4,800 values in all its bands"):
            decode(data, max_pixels=600, bands=[0])


def test_a_missing_codec_is_a_bad_sample_but_a_missing_library_is_not(monkeypatch):
    data = tiff(unit(RGB))
    with tifffile.TiffFile(file := io.BytesIO(data)) as opened:
        # imagecodecs is built without this codec, and raises an ImportError for it.
        opened.pages.first.tags["Compression"].overwrite(int(tifffile.COMPRESSION.JETRAW))
    with pytest.raises(SampleError, match="jetraw"):
        decode(file.getvalue())
    monkeypatch.setitem(sys.modules, "feedline_loader.images.tiff", None)
    with pytest.raises(ImportError):
        decode(data)


@pytest.mark.parametrize("channels", [1, 3])
def test_large_png_metadata_is_no_obstacle(channels, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**20)
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="3"/>' + " " * 2**21, zip=True)
    text.add(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2**21)))
    large = {"pnginfo": text, "icc_profile": bytes(2**21)}
    with pytest.raises(SampleError, match="metadata is too large"):
        decode(png(RGB, **large))
    with warnings.catch_warnings():
        configure_pillow(10**8)
    assert np.array_equal(
        decode(png(RGB, **large), channels)[0][::-1, ::-1], decode(png(RGB), channels)[0]
    )
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**20)
    assert np.array_equal(decode_mask(memoryview(png(GREY, **large)), 10**6), GREY)


INK = np.dstack([np.zeros_like(RGB), ALPHA])
IS_INK = ALPHA > 128
PALETTE = Image.fromarray(IS_INK.astype(np.uint8))
PALETTE.putpalette([0, 0, 1, 0, 0, 0])
DRAWINGS = {
    "png": (png(INK), ALPHA),
    "png grey": (png(INK[..., 2:]), ALPHA),
    "png 16 bits": (imagecodecs.png_encode(INK.astype(np.uint16) * 257), ALPHA),
    "png palette": (encoded(PALETTE, "PNG", transparency=0), IS_INK * 255),
    "png colour key": (png(IS_INK.astype(np.uint8) ^ 1, transparency=1), IS_INK * 255),
    "gif": (encoded(PALETTE, "GIF", transparency=0), IS_INK * 255),
    "webp": (encoded(Image.fromarray(INK), "WEBP", lossless=True), ALPHA),
    "tiff": (encoded(Image.fromarray(INK), "TIFF"), ALPHA),
    "tiff float": (tiff(unit(INK), photometric="rgb", extrasamples=["assocalpha"]), ALPHA),
}


@pytest.mark.usefixtures("either_reader")
@pytest.mark.parametrize("name", DRAWINGS)
def test_transparent_images_are_drawn_on_the_background(name):
    data, alpha = DRAWINGS[name]
    pixels, loss = decode(data, background=(255, 0, 102))
    assert np.abs(pixels - (1 - alpha[..., None] / 255) * (255, 0, 102)).max() <= 1
    assert loss is None


def test_opaque_files_skip_pillow_even_with_a_background():
    files = [png(RGB), encoded(picture(0)), encoded(picture(0), "WEBP", lossless=True)]
    options = {"channels": 3, "exif": True, "max_pixels": 10**6}
    assert prepare(files, **options, conversion=Conversion(background=9)).blobs == files


@pytest.mark.parametrize(
    "options",
    [{"value_range": (1, 1)}, {"value_range": 255}, {"background": (1, 2)}, {"bands": (0, 1)}],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(RecipeError, match=f"Decode: {next(iter(options))} "):
        ops.Decode(**options)


def recipe_for(folder, files, op, batch_size=2):
    for index, data in enumerate(files):
        (folder / f"{index:02}.png").write_bytes(data)
    return Recipe(sources.Folder(folder), [Field("image", [op])], batch_size)


@pytest.mark.filterwarnings("error")
def test_both_engines_give_the_converted_pixels(any_server, tmp_path):
    files = [tiff(twelve_bits(RGB)), png(INK), png(RGB)]
    recipe = recipe_for(tmp_path, files, ops.Decode(value_range=TWELVE, background=255), 3)
    with Loader(recipe, any_server) as loader:
        (batch,) = loader
    assert np.array_equal(batch["image"], [RGB, as_rgb(255 - ALPHA), RGB])


@pytest.mark.parametrize(
    ("odd_one", "position", "remedy"),
    [
        (tiff(unit(GREY)), 0, "value_range"),
        (tiff(unit(GREY)), 1, "value_range"),
        (png(INK), 0, "background"),
    ],
    ids=["in the survey", "after the survey", "transparent"],
)
def test_the_trainer_is_warned_once(server, tmp_path, odd_one, position, remedy):
    files = [png(RGB)] * 40
    files[position] = odd_one
    recipe = recipe_for(tmp_path, files, ops.Decode(), 20)
    with (
        pytest.warns(FeedlineWarning, match=remedy) as caught,
        Loader(recipe, server, repeat=2) as loader,
    ):
        list(loader)
    assert len(caught) == 1


def write_masks(folder, mask):
    for name, data in (("images/a.png", png(RGB)), ("masks/a.png", png(mask.astype(np.uint8)))):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return {"source": folder / "images", "masks": folder / "masks", "batch_size": 1, "size": 16}


def test_masks_of_0_and_255_get_a_warning(server, tmp_path):
    recipe = presets.segmentation(**write_masks(tmp_path, IS_INK * 255))
    with (
        pytest.warns(FeedlineWarning, match=r"relabel=\{255: 1\}"),
        Loader(recipe, server) as loader,
    ):
        list(loader)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mask", "options"),
    [(IS_INK * 255, {"relabel": {255: 1}}), (np.where(IS_INK, 255, GREY % 2), {}), (0 * GREY, {})],
    ids=["relabelled", "with a class", "empty"],
)
def test_other_masks_get_none(server, tmp_path, mask, options):
    with Loader(presets.segmentation(**write_masks(tmp_path, mask), **options), server) as loader:
        assert len(list(loader)) == 1
