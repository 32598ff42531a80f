import importlib.metadata
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from feedline import Loader, ServerError, presets
from feedline_loader.engines.cuda_driver import count_gpus
from feedline_server.options import ByteSize
from support.batches import fingerprints
from support.servers import FEEDLINE, Server


def test_several_clients_and_recipes_are_served_at_once(photos, server):
    recipes = [presets.imagenet_train(photos, batch_size=4, size=32 + n, seed=n) for n in range(4)]

    def run(recipe):
        with Loader(recipe, server, repeat=2) as loader:
            return fingerprints(loader)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, recipes * 2)) == list(map(run, recipes)) * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_busy_server_cleanly(photos, number):
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(photos.parent, "--socket-dir", folder, bind=f"ipc://{folder}/s") as server,
        # A relative path starts at the root.
        Loader(presets.imagenet_train(photos.name, batch_size=8), server.address) as loader,
    ):
        next(iter(loader))
        assert loader.stats()["transport"] == "shared memory"
        server.process.send_signal(number)
        assert server.process.wait(30) == 0
        assert "Engine tuned" in server.log()
        assert "Traceback" not in server.log()
        assert list(Path(folder).iterdir()) == []


def refusal(*flags):
    result = subprocess.run([*FEEDLINE, "serve", *flags], capture_output=True, text=True)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr


def test_the_version_is_printed():
    output = subprocess.check_output([*FEEDLINE, "--version"], text=True)
    assert output.split() == ["feedline", importlib.metadata.version("feedline")]


def test_a_missing_root_is_refused(tmp_path):
    assert "is not a folder" in refusal("--root", tmp_path / "nowhere")


def test_a_gpu_that_is_not_there_is_an_error():
    try:
        absent = count_gpus()
    except ServerError:
        absent = 0
    assert "use --device cpu" in refusal("--device", f"gpu:{absent}")


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), (512, 512), ("64MB", 64 << 20), ("1.5 GiB", 3 << 29), ("2g", 2 << 30)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert ByteSize.parse(text) == size
