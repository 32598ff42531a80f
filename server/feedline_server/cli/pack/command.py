"""The `feedline pack` command."""

from pathlib import Path
from typing import Annotated

import typer

from feedline_protocol.errors import RecipeError
from feedline_protocol.sources import Mix
from feedline_server.cli.common import inputs, terminal
from feedline_server.options import ByteSize


def pack(
    source: inputs.SourceArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="Folder to write the shards to.")],
    settings: inputs.Settings = None,
    name: Annotated[str, typer.Option(help="Prefix of the shards' file names.")] = "data",
    shard_size: Annotated[
        int, typer.Option(metavar="SIZE", parser=ByteSize.parse, help="Maximum size of a shard.")
    ] = "128MB",  # type: ignore[assignment]
    shuffle: Annotated[
        int | None,
        typer.Option(metavar="SEED", min=0, help="Shuffle the samples, for sequential readers."),
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave bad samples out instead of stopping.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace existing shards with the same --name.")
    ] = False,
    beside: Annotated[
        bool, typer.Option("--beside", help="Allow OUT to hold shards with other names.")
    ] = False,
    as_json: terminal.AsJson = False,
) -> None:
    """Write a data set as TFRecord shards, without re-encoding its images."""
    from feedline_server.cli.common.dataset import open_dataset
    from feedline_server.cli.pack.records import RecordEncoder, write_records
    from feedline_server.cli.pack.shard_writer import write_shards

    with terminal.exit_on_error(as_json), terminal.progress_bar() as show:
        options = inputs.parse_settings(settings)
        spec, _ = inputs.parse_source(source, options)
        inputs.reject_unused(options, spec)
        if isinstance(spec, Mix):
            raise RecipeError("Shards cannot store a Mix's weights and splits. Pack each source.")
        with (
            open_dataset(spec, show, keep_damaged=skip_bad) as data,
            write_shards(out, name, shard_size, data.source, overwrite, beside) as shards,
        ):
            encoder = RecordEncoder(data)
            skipped = write_records(data, encoder, shards.add, shuffle, skip_bad)
            shards.text_columns = encoder.text_columns()
    warnings = data.damaged_shards + data.warnings + encoder.warnings()
    if as_json:
        report = {
            "samples": shards.records,
            "bytes": shards.size,
            "shards": list(map(str, shards.paths)),
            "side_file": str(shards.sidecar_path),
            "skipped": skipped,
            "warnings": warnings,
        }
        terminal.print_json(report)
        return
    for sample in skipped:
        terminal.print_line(f"Left out {sample.name!r}: {sample.reason}")
    for warning in warnings:
        terminal.print_line(f"Warning: {warning}")
    samples = terminal.pluralize(shards.records, "sample")
    size, count = terminal.format_bytes(shards.size), terminal.pluralize(len(shards.paths), "shard")
    terminal.print_line(f"Packed {samples}, {size}, into {count}: {out / name}-*")
