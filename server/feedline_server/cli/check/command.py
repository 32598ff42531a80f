"""The `feedline check` command."""

from typing import Annotated

import typer

from feedline_server.cli.common import inputs, terminal


def check(
    source: inputs.SourceArgument,
    settings: inputs.Settings = None,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read the data as this preset does.")
    ] = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict",
            help="Also exit with 1 on warnings, duplicates, or damaged images that decode.",
        ),
    ] = False,
    limit: Annotated[
        int, typer.Option(min=0, help="Maximum entries in each list of the report. --json has all.")
    ] = 20,
    as_json: terminal.AsJson = False,
) -> None:
    """Decode every sample, and report bad files, formats, sizes, labels and duplicates."""
    from feedline_server.cli.check.report import print_report
    from feedline_server.cli.check.scan import scan_dataset
    from feedline_server.cli.common.dataset import open_dataset

    with terminal.exit_on_error(as_json), terminal.progress_bar() as show:
        options = inputs.parse_settings(settings)
        if preset is None:
            spec, recipe = inputs.parse_source(source, options)
            inputs.reject_unused(options, spec)
        else:
            recipe = inputs.preset_recipe(preset, source, options, batch_size=2)  # MixUp needs 2.
            spec = recipe.source
        with open_dataset(spec, show, keep_damaged=True) as data:
            report = scan_dataset(data, recipe)
    if as_json:
        terminal.print_json(report)
    else:
        print_report(report, limit)
    has_warnings = report.warnings or report.duplicates or report.flawed
    if report.bad or report.damaged_shards or (strict and has_warnings):
        raise typer.Exit(terminal.EXIT_PROBLEMS_FOUND)
