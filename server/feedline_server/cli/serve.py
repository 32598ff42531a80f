"""`feedline serve`, with one flag for each of the server's options."""

import inspect
import logging
import os
import sys
from typing import Annotated, Any, get_args, get_origin

import msgspec
import typer

from feedline_server.options import ByteSize, ServerOptions


def serve(**flags: Any) -> None:
    """Serve batches until Ctrl-C or SIGTERM."""
    from feedline_server import run

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    options = ServerOptions.from_mapping({k: v for k, v in flags.items() if v is not None})
    run.serve(options, _announce)
    # A thread stuck on dead storage must not keep the process alive.
    sys.stderr.flush()
    os._exit(0)


def _announce(addresses: list[str]) -> None:
    for address in addresses:
        print(f"feedline ready on {address}", flush=True)


def _flag(option: msgspec.structs.FieldInfo) -> inspect.Parameter:
    kind, meta = get_args(option.type)
    default, metavar = option.default, None
    if get_origin(kind) is tuple:
        kind, default, metavar = list[str], " ".join(default), "TEXT"
    elif kind is ByteSize:
        kind, default, metavar = str, default and f"{default / 2**30:g}GB", "SIZE"
    flag = typer.Option(
        f"--{option.name.replace('_', '-')}",
        help=meta.description,
        metavar=metavar,
        show_default=str(default) if default else False,
    )
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_flags = [_flag(option) for option in msgspec.structs.fields(ServerOptions)]
serve.__signature__ = inspect.Signature(_flags)  # type: ignore[attr-defined]
serve.__annotations__ = {flag.name: flag.annotation for flag in _flags}
