"""The `feedline` subcommands. Each imports its heavy dependencies only when it runs."""

import importlib.metadata
from typing import Annotated

import typer

from feedline_server.cli.bench.command import bench
from feedline_server.cli.check.command import check
from feedline_server.cli.doctor.command import doctor
from feedline_server.cli.keygen import keygen
from feedline_server.cli.pack.command import pack
from feedline_server.cli.peek.command import peek
from feedline_server.cli.ray import ray
from feedline_server.cli.serve import serve
from feedline_server.cli.status import status

app = typer.Typer(
    help="A loader service for image training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(requested: bool) -> None:
    if requested:
        print("feedline", importlib.metadata.version("feedline"))
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


for command in (serve, status, peek, check, pack, doctor, bench, keygen):
    app.command()(command)
app.add_typer(ray, name="ray")
