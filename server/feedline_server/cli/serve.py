"""`feedline serve`, with one flag for each of the server's options."""

import inspect
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import msgspec
import typer

from feedline_protocol.errors import FeedlineError
from feedline_server.cli.config import misspelt_variables, read_settings
from feedline_server.monitoring.logs import start_logging
from feedline_server.options import ByteSize, ServerOptions

log = logging.getLogger("feedline")


def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of options and named recipes.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve batches until Ctrl-C or SIGTERM.

    Options can also be set in the --config file, or as variables such as FEEDLINE_CACHE_DIR.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    options, recipes = read_settings(given, os.environ, config)
    start_logging(options.log_format)
    for name, suggestion in misspelt_variables(os.environ).items():
        log.warning("Ignoring the unknown variable %s. Did you mean %s?", name, suggestion)

    from feedline_server.supervisor.run import run_server

    try:
        status = run_server(options, _print_ready, named_recipes=recipes)
    except FeedlineError as error:
        if options.log_format == "text":
            raise
        log.error("%s", error)
        raise typer.Exit(2) from None
    # A thread stuck on unresponsive storage must not keep the process alive.
    sys.stderr.flush()
    os._exit(status)


def _print_ready(addresses: list[str]) -> None:
    for address in addresses:
        print(f"feedline ready on {address}", flush=True)


def _flag_parameter(option: msgspec.structs.FieldInfo) -> inspect.Parameter:
    kind, help, *_ = get_args(option.type)
    default, metavar = option.default, None
    if get_origin(kind) is tuple:
        kind, default, metavar = list[str], " ".join(default), "TEXT"
    elif kind is ByteSize:
        kind, default, metavar = str, default and f"{default / 2**30:g}GB", "SIZE"
    name = option.name.replace("_", "-")
    flag = typer.Option(
        f"--{name}/--no-{name}" if kind is bool else f"--{name}",
        help=help,
        metavar=metavar,
        show_default=str(default) if default else False,
    )
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


# Typer finds a command's flags in its signature, so replace **flags with a parameter per option.
_config = inspect.signature(serve).parameters["config"]
_flags = map(_flag_parameter, msgspec.structs.fields(ServerOptions))
serve.__signature__ = inspect.Signature([_config, *_flags])  # type: ignore[attr-defined]
