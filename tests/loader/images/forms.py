"""A sample file of every image variant, and reference decoding with DALI and with Pillow."""

import io
import struct
import zlib
from functools import cache

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps, PngImagePlugin

from support.images import encoded, picture

# These tests do not call configure_pillow, which sets this filter in a server.
FLAWED_METADATA = pytest.mark.filterwarnings("ignore::UserWarning:PIL.*")

PHOTO = picture(0, 45, 67)
JPEG = encoded(PHOTO, quality=90)
PROGRESSIVE = encoded(PHOTO, quality=90, progressive=True)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="%d"/></x:xmpmeta>'


def exif_with(orientation, byte_order=">"):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[271] = "A camera maker"
    exif[274] = orientation
    return exif.tobytes()


def with_segments(jpeg, *bodies, marker=0xE1):
    segments = [struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body for body in bodies]
    return jpeg[:2] + b"".join(segments) + jpeg[2:]


def with_stray_bytes(jpeg):
    return jpeg.replace(b"\xff\xdb", b"\0stray\xff\xff\xdb", 1)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_of(pixels, colour_type, *chunks):
    """Pillow writes no 16-bit colour."""
    header = struct.pack(">IIBBxxx", *pixels.shape[1::-1], 8 * pixels.itemsize, colour_type)
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    parts = [(b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*part) for part in parts)


def _with_alpha(mode="RGB"):
    image = PHOTO.convert(mode)
    image.putalpha(picture(1, 45, 67).convert("L").point(lambda level: level * (level > 100)))
    return image


def _text(key, value):
    info = PngImagePlugin.PngInfo()
    info.add_text(key, value)
    return info


@cache
def passthrough_forms():
    """The files that go to DALI unchanged."""
    pixels = np.asarray(PHOTO)
    forms = {
        f"jpeg {sampling}": simplejpeg.encode_jpeg(pixels, colorsubsampling=sampling)
        for sampling in ("444", "422", "420", "440", "411")
    }
    for orientation in range(1, 9):
        forms[f"jpeg turned {orientation}"] = encoded(
            PHOTO, exif=exif_with(orientation, "<>"[orientation % 2])
        )
    return forms | {
        "jpeg progressive": PROGRESSIVE,
        "jpeg grey": encoded(PHOTO.convert("L")),
        "jpeg restarts": encoded(PHOTO, restart_marker_blocks=2),
        "jpeg 1x1": encoded(PHOTO.resize((1, 1))),
        "jpeg thumbnail": with_segments(JPEG, exif_with(6) + encoded(PHOTO.resize((8, 8)))),
        "jpeg upright in xmp": with_segments(
            JPEG, b"http://ns.adobe.com/xap/1.0/\0<tiff:Orientation>1</tiff:Orientation>"
        ),
        "jpeg orientation 0": encoded(PHOTO, exif=exif_with(0)),
        "jpeg orientation 0 over xmp": encoded(PHOTO, xmp=XMP % 6, exif=exif_with(0)),
        "jpeg multi-picture": encoded(PHOTO, "MPO", save_all=True, append_images=[picture(1)]),
        "png": encoded(PHOTO, "PNG"),
        "png 1x1": encoded(PHOTO.resize((1, 1)), "PNG"),
        "png grey": encoded(PHOTO.convert("L"), "PNG"),
        "png 1-bit": encoded(PHOTO.convert("1"), "PNG"),
        "png palette": encoded(PHOTO.quantize(13), "PNG"),
        "png alpha": encoded(_with_alpha(), "PNG"),
        "png grey alpha": encoded(_with_alpha("L"), "PNG"),
        "png trailer": encoded(PHOTO, "PNG") + b"trailer",
    }


@cache
def all_forms():
    pixels = np.asarray(PHOTO)
    deep = pixels.astype(">u2") * 256 + pixels[::-1]
    deep_grey = Image.fromarray(deep[..., 0].astype(np.uint16))
    xmp_segment = b"http://ns.adobe.com/xap/1.0/\0"
    long_orientation = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 274, 4, 1, 6, 0)
    frames = {"save_all": True, "append_images": [picture(1, 45, 67)]}
    forms = {
        "jpeg cmyk": encoded(PHOTO.convert("CMYK")),
        "jpeg cmyk turned": encoded(PHOTO.convert("CMYK"), exif=exif_with(6)),
        "jpeg ycck": simplejpeg.encode_jpeg(np.array(_with_alpha()), colorspace="CMYK"),
        "jpeg rgb": encoded(PHOTO, keep_rgb=True),
        "jpeg stray bytes": with_stray_bytes(encoded(PHOTO, exif=exif_with(8))),
        "jpeg trailer": JPEG + b"trailer" + bytes(50),
        "jpeg xmp first": with_segments(JPEG, xmp_segment + b"<x/>", exif_with(6)),
        "jpeg xmp turned": encoded(PHOTO, xmp=XMP % 6),
        "jpeg exif over xmp": encoded(PHOTO, xmp=XMP % 6, exif=exif_with(3)),
        "jpeg two exifs": with_segments(JPEG, exif_with(6), exif_with(3)),
        "jpeg orientation 9": encoded(PHOTO, exif=exif_with(9)),
        "jpeg orientation as long": with_segments(JPEG, long_orientation),
        "jpeg exif cut short": with_segments(JPEG, exif_with(6)[:20]),
        "png palette alpha": encoded(_with_alpha().quantize(200), "PNG"),
        "png colour key": encoded(PHOTO, "PNG", transparency=PHOTO.getpixel((3, 3))),
        "png gamma": png_of(pixels, 2, (b"gAMA", struct.pack(">I", 45455))),
        "png srgb": png_of(pixels, 2, (b"sRGB", b"\0")),
        "png 16-bit": png_of(deep.astype(">u2"), 2),
        "png 16-bit grey": encoded(deep_grey, "PNG"),
        "png animated": encoded(PHOTO, "PNG", **frames),
        "png no end chunk": encoded(PHOTO, "PNG")[:-12],
        "png xmp turned": encoded(PHOTO, "PNG", pnginfo=_text("XML:com.adobe.xmp", XMP % 8)),
        "webp": encoded(PHOTO, "WEBP"),
        "webp lossless": encoded(PHOTO, "WEBP", lossless=True),
        "webp alpha": encoded(_with_alpha(), "WEBP"),
        "webp lossless alpha": encoded(_with_alpha(), "WEBP", lossless=True, exact=True),
        "webp animated": encoded(PHOTO, "WEBP", **frames),
        "bmp": encoded(PHOTO, "BMP"),
        "bmp palette": encoded(PHOTO.quantize(), "BMP"),
        "tiff lzw": encoded(PHOTO, "TIFF", compression="tiff_lzw"),
        "tiff alpha": encoded(_with_alpha(), "TIFF"),
        "tiff cmyk": encoded(PHOTO.convert("CMYK"), "TIFF"),
        "tiff fax": encoded(PHOTO.convert("1"), "TIFF", compression="group4"),
        "tiff 16-bit grey": encoded(deep_grey, "TIFF"),
        "gif animated": encoded(PHOTO, "GIF", **frames),
        "gif transparent": encoded(_with_alpha(), "GIF"),
        "avif": encoded(PHOTO, "AVIF", speed=10),
        "avif turned": encoded(PHOTO, "AVIF", speed=10, exif=exif_with(6)),
        "ppm": encoded(PHOTO, "PPM"),
        "pgm 16-bit": encoded(deep_grey, "PPM"),
        "jpeg 2000": encoded(PHOTO, "JPEG2000"),
    }
    for name in ("png", "webp", "tiff"):
        for orientation in range(1, 9):
            forms[f"{name} turned {orientation}"] = encoded(
                PHOTO, name, exif=exif_with(orientation)
            )
    return passthrough_forms() | forms


def by_pillow(data, channels, exif):
    """[height, width, channels], with 16 bits scaled to 8."""
    image = Image.open(io.BytesIO(data))
    if exif:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("I;16", "I"):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    image.info.pop("transparency", None)
    return np.atleast_3d(image.convert("RGB" if channels == 3 else "L"))


def by_dali(blob, windows, channels, exif):
    """Each window, given as top, left, height and width."""
    from nvidia.dali import Pipeline, fn, types

    windows = np.array(windows, np.int32)
    pipeline = Pipeline(len(windows), num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        inputs = [fn.external_source(name=name) for name in ("blob", "corner", "shape")]
        colour = types.RGB if channels == 3 else types.GRAY
        pipeline.set_outputs(
            fn.decoders.image_slice(
                *inputs, axis_names="HW", output_type=colour, adjust_orientation=exif
            )
        )
    (decoded,) = pipeline.run(
        blob=[np.frombuffer(blob, np.uint8)] * len(windows),
        corner=windows[:, :2].copy(),
        shape=windows[:, 2:].copy(),
    )
    return [decoded.at(row) for row in range(len(windows))]
