"""`feedline bench` and its flags."""

import dataclasses
import itertools
import json
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from feedline_protocol.errors import AccessError, SourceError

Many = list[str] | None

_WORK, _SERVER, _TIMING = "The work", "The server", "Timing"


def _flag(panel: str, help: str, metavar: str, **more: Any) -> object:
    return Option(help=help, metavar=metavar, rich_help_panel=panel, **more)


def bench(
    source: Annotated[
        str | None,
        Argument(help="A class folder, a list file or TFRecord. By default synthetic JPEGs."),
    ] = None,
    compare: Annotated[
        Many, Option(help="Also run dali, torch, tf.data or mindspore.", metavar="NAME,...")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print only JSON.")] = False,
    plot: Annotated[Path | None, Option(help="Draw a chart into this file.")] = None,
    recipe: Annotated[str, _flag(_WORK, "train, eval, or a TOML or JSON file.", "NAME")] = "train",
    batch_size: Annotated[Many, _flag(_WORK, "By default 64. Several are swept.", "N,...")] = None,
    size: Annotated[int | None, _flag(_WORK, "By default 224.", "PIXELS", min=1)] = None,
    dtype: Annotated[str | None, _flag(_WORK, "float32, float16 or uint8.", "TYPE")] = None,
    clients: Annotated[Many, _flag(_WORK, "Ranks at once. Several are swept.", "N,...")] = None,
    server: Annotated[
        str | None,
        _flag(_SERVER, "A running one; else private.", "ADDRESS", envvar="FEEDLINE_SERVER"),
    ] = None,
    device: Annotated[str | None, _flag(_SERVER, "auto, cpu, gpu or gpu:N.", "NAME")] = None,
    engine: Annotated[str | None, _flag(_SERVER, "auto, tuned or dali.", "NAME")] = None,
    threads: Annotated[Many, _flag(_SERVER, "Engine threads. Several are swept.", "N,...")] = None,
    server_option: Annotated[
        Many, _flag(_SERVER, "Any flag of `feedline serve`; repeatable.", "NAME=VALUE")
    ] = None,
    tune: Annotated[
        bool,
        Option(
            "--tune", help="Find the best --threads and --hw-decoder-load.", rich_help_panel=_SERVER
        ),
    ] = False,
    timeout: Annotated[float, _flag(_SERVER, "How long to wait for it.", "SECONDS")] = 10,
    rounds: Annotated[int, _flag(_TIMING, "Timed turns for each loader.", "N", min=1)] = 11,
    seconds: Annotated[
        float | None, _flag(_TIMING, "Of one round; by default 1.", "SECONDS", min=0, max=3600)
    ] = None,
    batches: Annotated[
        int | None, _flag(_TIMING, "In one round, in place of --seconds.", "N", min=1)
    ] = None,
) -> None:
    """Measure images a second, batch latency and CPU an image, alone or beside other loaders."""
    from feedline_loader.cores import available_cores
    from feedline_server.cli.bench import arguments, chart, synthetic, tuning
    from feedline_server.cli.bench import compare as comparing
    from feedline_server.cli.bench.lane import BenchError
    from feedline_server.cli.bench.peers import check_peers, make_peer
    from feedline_server.cli.bench.results import Report, Setting
    from feedline_server.cli.bench.rounds import Length
    from feedline_server.cli.bench.table import print_report

    check_peers(names := arguments.words(compare))
    peers = {name: partial(make_peer, name) for name in names}
    if seconds is not None and batches is not None:
        raise BenchError("--seconds and --batches both set a round's length. Give one of them.")
    length = Length(batches=batches) if seconds is None else Length(seconds)
    choice = arguments.server_choice(
        server, server_option or (), timeout, sets_threads=bool(threads or tune), device=device,
        engine=engine,
    )  # fmt: skip
    thread_counts: list[int | None] = [*arguments.counts("--threads", threads)]
    if plot is not None:
        chart.check_target(plot)
    is_preset = recipe in arguments.PRESETS
    is_synthetic = is_preset and source is None
    if not is_preset and (size or dtype):
        raise BenchError("--size and --dtype are for train and eval. Set them in the recipe file.")
    with ExitStack() as stack:
        if is_synthetic:
            source = stack.enter_context(tempfile.TemporaryDirectory(prefix="feedline-bench-"))
        if is_preset and source is not None:
            chosen = arguments.preset_recipe(recipe, source, size, dtype)
        else:
            chosen = arguments.file_recipe(recipe, source)
        settings = [
            Setting(*values)
            for values in itertools.product(
                arguments.counts("--batch-size", batch_size) or [chosen.batch_size or 1],
                thread_counts or [None],
                arguments.counts("--clients", clients) or [1],
            )
        ]
        if tune and (peers or threads or len(settings) > 1):
            raise BenchError("--tune sweeps by itself. Leave out --compare, --threads and lists.")
        run = partial(comparing.compare, chosen, peers, server=choice, rounds=rounds, length=length)
        if is_synthetic and source is not None:
            synthetic.write_photos(Path(source))
        try:
            if tune:
                results, best_flags = tuning.tune(run, settings[0], available_cores())
            else:
                results, best_flags = run(settings), None
        except (AccessError, SourceError):
            if not is_synthetic:
                raise
            raise BenchError(
                "The server cannot read synthetic JPEGs from this machine's temporary folder. "
                "Give a SOURCE beneath its --root."
            ) from None
    report = Report(
        source=None if is_synthetic else str(getattr(chosen.source, "path", "the recipe")),
        synthetic=is_synthetic,
        recipe=f"imagenet_{recipe} ({size or 224} px, {dtype or 'float32'})"
        if is_preset
        else repr(recipe),
        cores=available_cores(),
        rounds=rounds,
        results=results,
        best_flags=best_flags,
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        print_report(report)
    if plot is not None:
        chart.draw(report, plot)
