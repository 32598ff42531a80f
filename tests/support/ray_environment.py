"""Running Ray in tests, with no lookups outside the machine and with long timeouts."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from typer.testing import CliRunner

from feedline_server.cli import app
from support.long_epoch import DEADLINE_SECONDS
from support.namespaces import assert_isolated


@contextmanager
def ray_environment():
    """Enter this before importing Ray."""
    assert_isolated()
    # Without this file, Ray asks the clouds' metadata services even when it reports nothing.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        os.environ.update(
            TMPDIR=short,
            RAY_USAGE_STATS_ENABLED="0",
            # Ray then takes loopback for its own address, and does not look for a route out.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_enable_worker_prestart="0",
            RAY_prestart_worker_first_driver="0",
            # On a busy machine, Ray must neither give up on slow processes nor kill any for memory.
            RAY_raylet_start_wait_time_s=str(DEADLINE_SECONDS),
            RAY_worker_register_timeout_seconds=str(DEADLINE_SECONDS),
            RAY_agent_register_timeout_ms=str(1000 * DEADLINE_SECONDS),
            RAY_memory_monitor_refresh_ms="0",
        )
        yield


def command(*arguments):
    """Run `feedline ray` in this process, which has joined the cluster already."""
    done = CliRunner().invoke(app, ["ray", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout.strip()
