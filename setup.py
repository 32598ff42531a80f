"""The C extensions. They are optional, so that a client installs without a compiler."""

from glob import glob

from setuptools import Extension, setup

SPLICE_AND_DECODE = ("parse", "huffman", "scan", "splice", "libjpeg", "digest", "store")


def extension(name: str, folder: str, *shared: str) -> Extension:
    """An extension made of the C files in `folder`, and the `shared` ones from other folders."""
    return Extension(
        name,
        sources=[*sorted(glob(f"{folder}/*.c")), *shared],
        depends=sorted(glob("loader/native/*/*.h")),
        # No fused multiply-add: every code path must round alike.
        extra_compile_args=["-O3", "-ffp-contract=off"],
        optional=True,
    )


setup(
    ext_modules=[
        extension(
            "feedline_loader.engines.cpu._kernel",
            "loader/native/kernel",
            *(f"loader/native/splice/{name}.c" for name in SPLICE_AND_DECODE),
            "loader/native/headers/jpeg.c",
        ),
        extension("feedline_loader._counters", "loader/native/counters"),
        extension("feedline_loader.planning._draws", "loader/native/draws"),
        extension("feedline_loader.images._headers", "loader/native/headers"),
        extension(
            "feedline_loader.storage._read",
            "loader/native/read",
            "loader/native/headers/jpeg.c",
            "loader/native/headers/png.c",
        ),
        extension(
            "feedline_loader.images._splice", "loader/native/splice", "loader/native/headers/jpeg.c"
        ),
    ]
)
