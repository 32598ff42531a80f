"""Faults that a GPU could have, injected into the CPU's DALI engine in every new Python process."""

import os
import signal
import time

import numpy as np

from feedline_loader.engines.dali.engine import DaliEngine


def inject(monkeypatch, folder, fault, switch):
    """Make engines of new processes fail whenever `switch` is on."""
    program = f"import {__name__}; {__name__}.install({fault!r}, {switch!r})"
    (folder / "sitecustomize.py").write_text(program)
    tests = os.path.dirname(os.path.dirname(__file__))
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{tests}", prepend=os.pathsep)


def install(fault, switch):
    new_runner = DaliEngine.new_runner

    def new_faulty_runner(engine):
        run = new_runner(engine)

        def run_then_fail(job, outputs):
            seconds = run(job, outputs)
            if getattr(engine.config, switch):
                _FAULTS[fault](*outputs.values())
            return seconds

        return run_then_fail

    DaliEngine.new_runner = new_faulty_runner


def _shift_last_image(images):
    images[-1] = np.roll(images[-1], 1, axis=1)


def _raise(images):
    raise RuntimeError("nvImageCodec failure")


_FAULTS = {
    "wrong pixels": _shift_last_image,
    "exception": _raise,
    "crash": lambda images: signal.raise_signal(signal.SIGSEGV),
    "hang": lambda images: time.sleep(3600),
}
