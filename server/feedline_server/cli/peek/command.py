"""The `feedline peek` command."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from feedline._preview.legend import Legend
from feedline_protocol.errors import FeedlineWarning
from feedline_server.cli.common import inputs, terminal
from feedline_server.cli.common.allowed_code import AllowCode, check_code


def peek(
    source: inputs.SourceArgument,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="A preset to apply, from feedline.presets.")
    ] = None,
    settings: inputs.Settings = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show only these columns of a source. Can be repeated."),
    ] = None,
    epoch: Annotated[
        int, typer.Option(min=0, max=2**61, show_default=False, help="Epoch, from 0.")
    ] = 0,
    step: Annotated[int, typer.Option(help="Step in the epoch, from 0. -1 is the last.")] = 0,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: the recipe's batch size, or else 16.")
    ] = None,
    rank: Annotated[int, typer.Option(min=0, help="Show the batch of this rank.")] = 0,
    world_size: Annotated[int, typer.Option(min=1, help="Number of ranks in the job.")] = 1,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to list.")] = 8,
    sheet: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Save a contact sheet of the batch.")
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Default: FEEDLINE_SERVER, or else a private server."),
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a server to answer.")] = 10,
    allow_code: AllowCode = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Show the batch that a trainer gets at any epoch and step."""
    from feedline_server.cli.peek.fetch import build_recipe, fetch_batch
    from feedline_server.cli.peek.report import print_report, save_sheet

    # With no preset or recipe, nothing is resized, so the rows may differ in shape.
    ragged = preset is None and not inputs.is_recipe_file(source)
    with terminal.exit_on_error(as_json):
        with warnings.catch_warnings(record=True) as caught, terminal.progress_bar() as show:
            warnings.simplefilter("always", FeedlineWarning)
            recipe = build_recipe(source, preset, settings, column, batch_size, server, show)
            check_code(recipe, allow_code)
            show("Fetching the batch", 0, None)
            batch, report = fetch_batch(
                recipe, epoch, step, world_size, ragged, server=server, rank=rank, timeout=timeout
            )
        report.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
        legend = Legend(recipe.fields, report.classes)
        if sheet is not None:
            save_sheet(batch, legend, sheet)
            report.sheet = str(sheet)
        report.add_contents(batch, legend, rows)
    if as_json:
        terminal.print_json(report)
    else:
        print_report(report)
