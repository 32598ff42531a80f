"""A private server: the child process that a Loader starts when it is given no server address.

The process prints one line of JSON: its GPU once it serves, or the error if it could not start.
It appends its warnings to a file, one per line. The Loader reads that file and issues the warnings
in the training process.
"""

import json
import logging
import os
import shutil
from typing import Any, NoReturn

from feedline_protocol.errors import FeedlineError, MissingExtraError
from feedline_server.monitoring.logs import start_logging
from feedline_server.options import ServerOptions

log = logging.getLogger("feedline")


def main(settings_json: str) -> NoReturn:
    settings = json.loads(settings_json)
    # The parent stops reading after one line, so libraries must not print to its pipe.
    to_parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def report_startup(**report: object) -> None:
        with to_parent:
            print(json.dumps(report), file=to_parent)

    def is_orphaned() -> bool:
        # Poll instead of using PR_SET_PDEATHSIG, which fires as soon as the thread that started
        # the server ends, even if the parent process is still running.
        return bool(os.getppid() != settings["parent"])

    status = 0
    try:
        try:
            import feedline_server.app  # noqa: F401 (fails here if the extra is missing)
            from feedline_loader.cores import available_cores
            from feedline_server.supervisor.plan import gpu_of
            from feedline_server.supervisor.run import run_server
        except ModuleNotFoundError as missing:
            feature = f"With no server= or FEEDLINE_SERVER, a Loader (lacking {missing.name})"
            raise MissingExtraError.for_feature(feature, "server") from None
        defaults = {
            "root": "/",
            # Nothing to drain: a private server is stopped only after its clients have gone.
            "drain_timeout": 0,
            "threads": max(1, available_cores() // settings["ranks_sharing_cores"]),
        }
        given, folder = settings["options"], settings["folder"]
        device = _choose_device(given.get("device"), settings["gpu"], settings["local_rank"])
        values = {**defaults, **given, "device": device, "bind": settings["address"]}
        options = ServerOptions.from_mapping(values)
        start_logging(options.log_format, folder)
        _warn_of_ignored_settings(given)
        status = run_server(
            options, lambda _: report_startup(gpu=gpu_of(options)), is_orphaned, {}, folder
        )
    except FeedlineError as error:
        report_startup(error=[type(error).__name__, str(error)])
    finally:
        if is_orphaned():
            shutil.rmtree(settings["folder"], ignore_errors=True)
    # A thread stuck on unresponsive storage must not keep the process alive.
    os._exit(status)


def _choose_device(given: object, preferred_gpu: str | None, local_rank: int) -> object:
    """Use the trainer's GPU, unless the options name the CPU or particular GPUs."""
    from feedline_server.supervisor.plan import index_of_gpu

    if given in (None, "auto", "gpu") and (index := index_of_gpu(preferred_gpu)) is not None:
        return f"{given or 'auto'}:{index}"
    return given or f"auto:{local_rank}"


def _warn_of_ignored_settings(given: dict[str, Any]) -> None:
    if "bind" in given:
        log.warning("bind is ignored. To listen on an address, run `feedline serve`.")
    # Two variables need no warning. A private server does use FEEDLINE_CACHE_DIR. FEEDLINE_ROOT,
    # which the Docker image always sets, only restricts what clients of `feedline serve` may read.
    names = {*ServerOptions.__struct_fields__, "config"} - {*given, "cache_dir", "root"}
    variables = [f"FEEDLINE_{name.upper()}" for name in sorted(names)]
    if ignored := [variable for variable in variables if os.environ.get(variable)]:
        log.warning(
            "Ignoring %s, which only `feedline serve` reads. Pass server_options= instead.",
            ", ".join(ignored),
        )
