"""Errors that explain why a file is not a usable image. They never quote the file's content."""

import re

from feedline_protocol.errors import SampleError

_IMAGE_SIGNATURES = {
    rb"\xff\xd8\xff": "JPEG",
    rb"\x89PNG": "PNG",
    rb"GIF8[79]a": "GIF",
    rb"RIFF....WEBP": "WebP",
    rb"BM.{12}[\x0c-\x7c]\0\0\0": "BMP",
    rb"II[*+]\0|MM\0[*+]": "TIFF",
    rb"....ftypavi[fs]": "AVIF",
    rb"P[1-6]\s+[#\d]": "PNM",
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": "JPEG 2000",
}

_RAW_PIXELS = "possibly raw pixels; if so, use the RawPixels op in place of Decode"
_CONVERT = "which Feedline does not read; convert it to JPEG or PNG"
# What a file that is not a supported image probably is, by its first bytes.
_OTHER_CONTENT = {
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the image",
    rb"(?i).*<(!doctype html|html|head|body)\b": "an HTML page, probably from a failed download",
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
    # Text must be UTF-8 without control characters. The UTF-8 check rules out most bright raw
    # pixels, whose bytes also avoid the control characters.
    rb"(\xef\xbb\xbf)?([\t\n\r -~]|[\xc2-\xf4][\x80-\xbf]{1,3})+.{0,3}\Z": "text",
}
_SNIFFED_BYTES = 512


def check_pixel_limit(pixels: int, max_pixels: int) -> None:
    if pixels > max_pixels:
        raise SampleError(
            f"the image has {pixels:,} pixels, over the limit of {max_pixels:,}; "
            "shrink it or raise the server's --max-pixels"
        )


def truncated_error(format_name: str) -> SampleError:
    return SampleError(f"truncated {format_name}: the data ends before the image does")


def detect_format(data: bytes) -> str | None:
    """The image format that the file's signature indicates."""
    return _first_match(_IMAGE_SIGNATURES, data)


def undecodable_error(data: bytes, detail: str = "") -> SampleError:
    """Build the error for a file that Pillow cannot decode. `detail` is Pillow's message."""
    if not data:
        return SampleError("empty: it has 0 bytes")
    if name := detect_format(data):
        if "truncated" in detail.lower():
            return truncated_error(name)
        if "MAX_TEXT" in detail or "text chunks" in detail:
            return SampleError(
                "its XMP or EXIF metadata is too large to read; remove it, or set "
                "Decode(exif=False)"
            )
        return SampleError(f"truncated or damaged {name}" + (f" ({detail})" if detail else ""))
    guess = _first_match(_OTHER_CONTENT, data[:_SNIFFED_BYTES]) or _RAW_PIXELS
    return SampleError(f"not an encoded image: its {len(data):,} bytes are {guess}")


def _first_match(names: dict[bytes, str], data: bytes) -> str | None:
    matches = (name for pattern, name in names.items() if re.match(pattern, data, re.DOTALL))
    return next(matches, None)
