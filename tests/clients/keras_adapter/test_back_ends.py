import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.shared import REPOSITORY


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_fit_evaluate_and_predict(backend):
    # Keras chooses its back end once, when it is imported.
    checks = Path(__file__).with_name("back_end_checks.py")
    environment = os.environ | {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    subprocess.run(command, env=environment, cwd=REPOSITORY, check=True)
