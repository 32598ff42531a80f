"""The `feedline bench` command and its arguments."""

import dataclasses
import itertools
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from feedline import AccessError, Recipe, SourceError, presets, sources
from feedline_server.cli.bench import BenchError
from feedline_server.cli.common.allowed_code import AllowCode, check_code
from feedline_server.cli.common.inputs import (
    has_boxes,
    parse_path,
    parse_settings,
    split_assignments,
)
from feedline_server.cli.common.terminal import AsJson
from feedline_server.options import ServerOptions

Repeated = list[str] | None

_DEFAULT_BATCH_SIZE = 64
_DEFAULT_CROP, _DEFAULT_RESIZE = 224, 256


def _option(panel: str, metavar: str | None, help: str, *names: str, **more: Any) -> object:
    return Option(*names, help=help, metavar=metavar, rich_help_panel=panel, **more)


# Option factories for the sections of --help.
_workload = partial(_option, "Workload (every combination of the N,... values is run)")
_server = partial(_option, "Server")
_timing = partial(_option, "Timing")


def bench(
    source: Annotated[
        str | None,
        Argument(help="The path of a data set in any format. Default: synthetic JPEGs."),
    ] = None,
    compare: Annotated[
        Repeated, Option(help="Also time dali, torch, tf.data or mindspore.", metavar="NAME,...")
    ] = None,
    as_json: AsJson = False,
    plot: Annotated[Path | None, Option(help="Save a chart as this PNG, SVG or PDF file.")] = None,
    recipe: Annotated[str, _workload("NAME", "train, eval, or a TOML or JSON file.")] = "train",
    batch_size: Annotated[Repeated, _workload("N,...", "Images per batch. Default: 64.")] = None,
    size: Annotated[int | None, _workload("PIXELS", "Crop size. Default: 224.", min=1)] = None,
    dtype: Annotated[str | None, _workload("TYPE", "float32 (default), float16 or uint8.")] = None,
    clients: Annotated[Repeated, _workload("N,...", "Ranks reading at once. Default: 1.")] = None,
    server: Annotated[
        str | None,
        _server("ADDRESS", "Use a running server, not a private one.", envvar="FEEDLINE_SERVER"),
    ] = None,
    device: Annotated[str | None, _server("NAME", "auto, cpu, gpu or gpu:N.")] = None,
    engine: Annotated[str | None, _server("NAME", "auto, tuned or dali.")] = None,
    threads: Annotated[Repeated, _server("N,...", "Engine thread counts to time.")] = None,
    server_option: Annotated[
        Repeated, _server("NAME=VALUE", "Any flag of `feedline serve`. Can be repeated.")
    ] = None,
    tune: Annotated[
        bool, _server(None, "Find the best --threads and --hw-decoder-load.", "--tune")
    ] = False,
    timeout: Annotated[float, _server("SECONDS", "How long to wait for the server.")] = 10,
    rounds: Annotated[int, _timing("N", "Timed rounds per loader.", min=1)] = 11,
    seconds: Annotated[
        float | None, _timing("SECONDS", "Length of a round. Default: 1.", min=0, max=3600)
    ] = None,
    batches: Annotated[
        int | None, _timing("N", "Batches per round, instead of --seconds.", min=1)
    ] = None,
    source_settings: Annotated[
        Repeated,
        Option("--set", metavar="NAME=VALUE", help="Set an option of the source. Can be repeated."),
    ] = None,
    allow_code: AllowCode = None,
) -> None:
    """Measure throughput, batch latency and CPU time per image, alone or against other loaders."""
    from feedline_loader.cores import available_cores
    from feedline_server.cli.bench import baselines, report, sweep, synthetic
    from feedline_server.cli.bench.feedline_client import ServerSettings
    from feedline_server.cli.bench.results import Report, Setting
    from feedline_server.cli.bench.rounds import RoundLength
    from feedline_server.cli.bench.workload import imagenet_recipe

    others = {name: baselines.find_baseline(name) for name in _split_commas(compare)}
    if seconds is not None and batches is not None:
        raise BenchError("--seconds and --batches both set a round's length. Give one of them.")
    length = RoundLength(batches=batches) if seconds is None else RoundLength(seconds)
    flags = {"device": device, "engine": engine}
    options = {name: value for name, value in flags.items() if value is not None}
    for name, value in split_assignments("--server-option", "threads=4", server_option):
        options[name.lstrip("-").replace("-", "_")] = value
    if server and (options or threads or tune):
        raise BenchError(
            "--device, --engine, --threads, --tune and --server-option configure a private server, "
            f"but {server!r} is already running. Give those settings to its `feedline serve`."
        )
    ServerOptions.from_mapping(options)  # Reject invalid options before any process starts.
    choice = ServerSettings(server or None, options, timeout)
    thread_counts: list[int | None] = [*_parse_counts("--threads", threads)]
    if plot is not None:
        report.check_chart_path(plot)
    is_preset = recipe in ("train", "eval")
    is_synthetic = is_preset and source is None
    if not is_preset and (size or dtype):
        raise BenchError("--size and --dtype are for train and eval. Set them in the recipe file.")
    if source_settings and source is None:
        raise BenchError("--set gives options to SOURCE. Give a path, or leave --set out.")
    spec = None if source is None else parse_path(source, parse_settings(source_settings))
    size, dtype = size or _DEFAULT_CROP, dtype or "float32"
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as photos:
        if is_preset and spec is not None and has_boxes(spec):
            shared: dict[str, Any] = {"size": size, "dtype": dtype, "train": recipe == "train"}
            chosen = presets.detection(spec, batch_size=_DEFAULT_BATCH_SIZE, **shared)
        elif is_preset:
            resize = round(size * _DEFAULT_RESIZE / _DEFAULT_CROP) if recipe == "eval" else None
            data = photos if spec is None else spec
            chosen = imagenet_recipe(data, _DEFAULT_BATCH_SIZE, size, resize, dtype)
        else:
            chosen = _read_recipe(recipe, spec)
        check_code(chosen, allow_code)
        combinations = itertools.product(
            _parse_counts("--batch-size", batch_size) or [chosen.batch_size or 1],
            thread_counts or [None],
            _parse_counts("--clients", clients) or [1],
        )
        settings = [Setting(*values) for values in combinations]
        if tune and (others or threads or len(settings) > 1):
            raise BenchError("--tune cannot be used with --compare, --threads or lists of values.")
        run = partial(sweep.compare, chosen, others, server=choice, rounds=rounds, length=length)
        if is_synthetic:
            synthetic.write_photos(Path(photos))
        try:
            if tune:
                results, best_flags = sweep.tune(run, settings[0], available_cores())
            else:
                results, best_flags = run(settings), None
        except (AccessError, SourceError):
            if not is_synthetic:
                raise
            raise BenchError(
                "The server cannot read synthetic JPEGs from this machine's temporary folder. "
                "Give a SOURCE under the server's --root."
            ) from None
    summary = Report(
        source=None if is_synthetic else str(getattr(chosen.source, "path", "the recipe")),
        synthetic=is_synthetic,
        recipe=f"imagenet_{recipe} ({size} px, {dtype})" if is_preset else repr(recipe),
        cores=available_cores(),
        rounds=rounds,
        results=results,
        best_flags=best_flags,
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(summary), indent=2))
    else:
        report.print_report(summary)
    if plot is not None:
        report.save_chart(summary, plot)


def _split_commas(values: Repeated) -> list[str]:
    """The distinct values of a flag that may be repeated, comma-separated, or both."""
    return list(dict.fromkeys(word.strip() for value in values or () for word in value.split(",")))


def _parse_counts(flag: str, values: Repeated) -> list[int]:
    words = _split_commas(values)
    for word in words:
        if not word.isdecimal() or int(word) < 1:
            raise BenchError(f"{flag} takes whole numbers from 1, as in 2 or 1,2,4, not {word!r}.")
    return [int(word) for word in words]


def _read_recipe(path: str, source: sources.Source | None) -> Recipe:
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise BenchError(
            f"--recipe takes train, eval or a TOML or JSON file, but {path!r} cannot be read: "
            f"{error.strerror}."
        ) from None
    recipe = Recipe.from_json(text) if path.lower().endswith(".json") else Recipe.from_toml(text)
    recipe = recipe.replace(batch_size=recipe.batch_size or _DEFAULT_BATCH_SIZE)
    return recipe if source is None else recipe.replace(source=source)
