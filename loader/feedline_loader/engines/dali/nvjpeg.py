"""The version of nvJPEG, the library that decodes JPEGs on a GPU. Reading it needs no GPU."""

import ctypes
import os
from functools import cache
from pathlib import Path

from nvidia import dali

# With an older nvJPEG, nvImageCodec hands a crop of any subsampled JPEG to its CPU decoder, because
# the crop's edges would differ from libjpeg's.
_FIRST_TO_DECODE_CROPS = (13, 2)
_MAJOR_VERSION, _MINOR_VERSION = 0, 1


def nvjpeg_decodes_crops() -> bool:
    version = nvjpeg_version()
    return version is not None and version >= _FIRST_TO_DECODE_CROPS


def old_nvjpeg_warning() -> str | None:
    """What to tell trainers if nvJPEG cannot decode crops."""
    if nvjpeg_decodes_crops():
        return None
    version = ".".join(map(str, nvjpeg_version() or ["unknown"]))
    return (
        f"Crop-only decoding is off, because it needs nvJPEG 13.2, and this one's version is "
        f"{version}. Images are decoded first and then cropped, which is slower. With a CUDA 13 "
        "driver, install the 'server' extra and upgrade nvidia-nvjpeg."
    )


@cache
def nvjpeg_version() -> tuple[int, int] | None:
    """None if the library is not found. DALI goes on to use the copy that this function loads."""
    for path in _search_paths():
        try:
            library = ctypes.CDLL(path)
        except OSError:
            continue
        major, minor = ctypes.c_int(), ctypes.c_int()
        library.nvjpegGetProperty(_MAJOR_VERSION, ctypes.byref(major))
        library.nvjpegGetProperty(_MINOR_VERSION, ctypes.byref(minor))
        return major.value, minor.value
    return None


def _search_paths() -> list[str]:
    """Where nvImageCodec looks for the library, in order. The system's folders come last."""
    cuda = str(dali.__cuda_version__)[:2]
    wheels = Path(dali.__file__).parents[1]
    folders = [
        *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")),
        f"{wheels}/cu{cuda}/lib",
        f"{wheels}/nvjpeg/lib",
        "/usr/local/cuda/lib64",
        "",
    ]
    return [os.path.join(folder, f"libnvjpeg.so.{cuda}") for folder in folders]
