"""Fake GPUs for testing real server processes. Each "GPU" is the tuned CPU engine.

A test injects a fault by creating a file in the fixture's folder, where N is the GPU's index:
`crash-N` kills the process as it starts, `refuse-N` fails its start-up check, `lose-N` loses the
GPU in the next batch, and `lose-always` loses any GPU in every batch.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

COUNT = 2
WARNING = "The fake card has fallen back"


def uuid_of(index):
    return f"00000000-0000-0000-0000-{index:012}"


class FakeCard:
    def __init__(self, index):
        self.uuid = uuid_of(index)


def environment(folder):
    """The variables that give every new Python process the fake cards."""
    code = f"from support import fake_cards; fake_cards.install({str(folder)!r})"
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{Path(__file__).parents[1]}"}


def install(folder):
    from feedline_loader.engines import cuda_driver

    cuda_driver.count_gpus, cuda_driver.Gpu = lambda: COUNT, FakeCard
    # A supervisor runs with -m. It needs no engine, and importing DALI is slow.
    if "-c" in sys.orig_argv:
        _install_engine(Path(folder))


def _install_engine(folder):
    from feedline_loader.engines import cuda_driver, select
    from feedline_loader.engines.cpu.engine import TunedEngine
    from feedline_protocol.errors import ServerError

    class FakeCardEngine(TunedEngine):
        def __init__(self, index, threads, cache):
            super().__init__(threads, cache)
            self.name, self.warnings, self._index = f"fake-gpu:{index}", (WARNING,), index
            self._is_lost = False

        def new_runner(self):
            run = super().new_runner()

            def run_or_fail(job, outputs):
                # Opening a recipe runs jobs of one image, which must pass.
                if len(job) > 1:
                    with suppress(FileNotFoundError):
                        (folder / f"lose-{self._index}").unlink()
                        self._is_lost = True
                    if (folder / "lose-always").exists():
                        self._is_lost = True
                if self._is_lost:
                    cuda_driver.raise_if_gpu_lost("CUDA_ERROR_ILLEGAL_ADDRESS")
                return run(job, outputs)

            return run_or_fail

    def choose_engine(device, cpu_engine, threads, hw_decoder_load, cache, *_):
        index = int(device.partition(":")[2] or 0) % COUNT
        if (folder / f"crash-{index}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if (folder / f"refuse-{index}").exists():
            raise ServerError(f"--device {device} cannot be used: the fake check failed.")
        return FakeCardEngine(index, threads, cache), "a fake GPU is usable"

    select.choose_engine = choose_engine
