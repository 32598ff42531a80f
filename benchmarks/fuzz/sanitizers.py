"""Running a fuzzer on a C extension built with the address and undefined-behaviour sanitizers."""

import argparse
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

NATIVE = Path(__file__).resolve().parents[2] / "loader" / "native"


def run(fuzz: Callable[[Any, int, float], None], name: str, *sources: str) -> None:
    """Call `fuzz(extension, seed, seconds)`. `sources` are patterns of files in loader/native."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--built", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.built:
        spec: Any = importlib.util.spec_from_file_location(name, options.built)
        spec.loader.exec_module(extension := importlib.util.module_from_spec(spec))
        fuzz(extension, options.seed, options.seconds)
        return
    flags = ["-shared", "-fPIC", "-g", "-O2", "-ffp-contract=off", "-fno-sanitize-recover=all"]
    flags += ["-fsanitize=address,undefined,float-cast-overflow"]
    files = [file for pattern in sources for file in NATIVE.glob(pattern)]
    # The sanitizer's library has to be loaded first, so the fuzzing runs in a second process.
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    settings = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/{name}.so"
        include = sysconfig.get_path("include")
        subprocess.run(["gcc", *flags, "-I", include, "-o", built, *files], check=True)
        command = [sys.executable, *sys.argv, "--built", built]
        sys.exit(subprocess.run(command, env=os.environ | settings).returncode)
