"""Whole epochs in a new client, with this code or with another checkout of Feedline.

The epochs run in a new process, which runs this file. It may use only what every release has.
"""

import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from harness import digests

from feedline import Loader, presets

FOLDERS = ("clients", "loader", "protocol", "server")


def prefix_for(checkout: Path | None) -> list[str]:
    """Goes before a Python command, to make it import Feedline from the checkout."""
    folders = [str(checkout / name) for name in FOLDERS] if checkout else []
    return ["env", f"PYTHONPATH={os.pathsep.join(folders)}"] if folders else []


def run_epochs(
    checkout: Path | None,
    cache_dir: Path,
    preset: str,
    source: Path,
    epochs: int,
    digest: bool,
    server: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Returns `images_per_second`, the `engine`, and with `digest` the `digests` of every row.

    `options` go to the preset. Without a `server`, the loader starts its own.
    """
    environment = os.environ | {"FEEDLINE_CACHE_DIR": str(cache_dir)}
    arguments = json.dumps([preset, str(source), epochs, digest, server, options])
    command = [*prefix_for(checkout), sys.executable, __file__, arguments]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    result: dict[str, Any] = json.loads(output)
    if checkout and not all(Path(file).is_relative_to(checkout) for file in result["packages"]):
        sys.exit(f"{checkout} is not a checkout of Feedline: Python used {result['packages']}.")
    if not result["engine"].startswith("tuned"):
        folder = checkout or "this checkout"
        sys.exit(f"Build the C extensions in {folder}: python setup.py build_ext --inplace")
    return result


def _run(
    preset: str, source: str, epochs: int, digest: bool, server: str | None, options: dict[str, Any]
) -> dict[str, Any]:
    recipe = getattr(presets, preset)(
        source, **{"batch_size": 64, "last_batch": "partial"} | options
    )
    where = {"server": server} if server else {"server_options": {"device": "cpu"}}
    images, rows = 0, []
    with Loader(recipe, repeat=epochs, **where) as loader:
        # Start the server and list the files before the clock starts.
        len(loader)
        began = time.perf_counter()
        for batch in loader:
            images += len(batch.ids)
            rows += digests(batch) if digest else []
        rate = images / (time.perf_counter() - began)
        engine = loader.stats()["engine"]
    names = ("feedline", "feedline_loader", "feedline_protocol", "feedline_server")
    packages = [importlib.util.find_spec(name).origin for name in names]
    return {"images_per_second": rate, "engine": engine, "digests": rows, "packages": packages}


if __name__ == "__main__":
    print(json.dumps(_run(*json.loads(sys.argv[1]))))
