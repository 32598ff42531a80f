"""The manual's Python samples run as they stand."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.shared import REPOSITORY

from .manual import PAGES, blocks_of, compiled

# One process for each framework: they take long to import, and not all can share one.
PROCESSES = {
    "torch": [
        "README.md",
        "docs/migrating.md",
        "docs/pytorch.md",
        "docs/sampling.md",
        "docs/transformers.md",
    ],
    "tensorflow": ["docs/keras.md", "docs/tensorflow.md"],
    "mindspore": ["docs/mindspore.md"],
    "jax": ["docs/jax.md"],
    "paddle": ["docs/paddle.md"],
}
PROCESSES["numpy"] = [page for page in PAGES if not any(page in p for p in PROCESSES.values())]
REASONS = {"the code that Feedline replaces", "needs a GPU", "needs a cluster", "needs a bucket"}


@pytest.mark.slow
@pytest.mark.parametrize("framework", PROCESSES)
def test_samples_run(framework, desk, desk_server):
    if framework == "mindspore" and sys.version_info >= (3, 13):
        pytest.skip("MindSpore has no release for Python 3.13")
    pages = PROCESSES[framework]
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("run_pages.py"), *pages],
        cwd=desk,
        env=os.environ | {"FEEDLINE_SERVER": desk_server, "PYTHONPATH": str(REPOSITORY / "tests")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert [page for page in pages if f"ran {page}\n" not in result.stdout] == []


def test_samples_that_are_not_run_compile_and_have_a_reason():
    left_out = [
        (page, each) for page in PAGES for each in blocks_of(page, "python") if each.not_run
    ]
    assert left_out
    for page, block in left_out:
        compiled(page, block)
        assert block.not_run in REASONS, f"{page}:{block.line}"
        if block.not_run == "the code that Feedline replaces":
            assert "feedline" not in block.code, f"{page}:{block.line}"
