"""Why bytes give no image, in plain words. No reason quotes the bytes themselves."""

import re

from feedline_protocol.errors import SampleError

_IMAGE_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftypavi[fs]",
    "PNM": rb"P[1-6]\s+[#\d]",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
}

_RAW_PIXELS = "possibly raw pixels; if so, use the RawPixels op in place of Decode"
_CONVERT = "which Feedline does not read; convert it to JPEG or PNG"
_LOOKALIKES = {
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the image",
    rb"(?i).*<(!doctype html|html|head|body)\b": "an HTML page, as a failed download leaves",
    rb"(?i).*<svg\b": f"an SVG drawing, {_CONVERT}",
    rb"....ftyp(hei[cx]|mif1)": f"a HEIF photo, {_CONVERT}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL image, {_CONVERT}",
    rb"%PDF-": f"a PDF document, {_CONVERT}",
    rb".{128}DICM": f"a DICOM file, {_CONVERT}",
    rb"\x93NUMPY": f"a NumPy array, {_CONVERT}",
    rb"....ftyp|RIFF....AVI ": "a video",
    rb"PK\x03\x04|\x1f\x8b\x08": "a ZIP or GZIP archive; unpack it first",
    rb"\0\x05\x16\x07": "macOS metadata (AppleDouble)",
    rb"[A-Za-z0-9+/_=-]{64,}\Z": f"Base64 text, or {_RAW_PIXELS}",
    # Bright pixels also lack control characters, but seldom stay within ASCII for long.
    rb"(\xef\xbb\xbf)?([\t\n\r -~]|[\xc2-\xf4][\x80-\xbf]{1,3})+.{0,3}\Z": "text",
}
_SNIFFED_BYTES = 512


def check_pixels(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise SampleError(
            f"the image has {height * width:,} pixels, over the limit of {max_pixels:,}; "
            "shrink it or raise the server's --max-pixels"
        )


def truncated(format_name: str) -> SampleError:
    return SampleError(f"truncated {format_name}: the data ends before the image does")


def format_of(data: bytes) -> str | None:
    """The image format that the first bytes announce."""
    return next(
        (name for name, start in _IMAGE_SIGNATURES.items() if re.match(start, data, re.DOTALL)),
        None,
    )


def undecodable(data: bytes, detail: str = "") -> SampleError:
    """The error for bytes that Pillow gave up on, with what it said about them."""
    if not data:
        return SampleError("empty: it has 0 bytes")
    if name := format_of(data):
        if "truncated" in detail.lower():
            return truncated(name)
        return SampleError(f"truncated or damaged {name}" + (f" ({detail})" if detail else ""))
    head = data[:_SNIFFED_BYTES]
    guess = next(
        (guess for start, guess in _LOOKALIKES.items() if re.match(start, head, re.DOTALL)),
        _RAW_PIXELS,
    )
    return SampleError(f"not an encoded image: its {len(data):,} bytes are {guess}")
