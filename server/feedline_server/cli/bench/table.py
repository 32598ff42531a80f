"""A report as text."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Table

from feedline_server.cli.bench.results import Report, Result, Spread

_SWEPT = {
    "batch_size": "batch",
    "threads": "threads",
    "clients": "clients",
    "hw_decoder_load": "hw load",
}
_WIDER_THAN_ANY_TABLE = 200


def print_report(report: Report) -> None:
    print(heading(report))
    print_results(report.results)
    ours = [result for result in report.results if result.stage_ms_per_batch]
    best = max(ours, key=lambda result: result.images_per_second.median)
    stages = (f"{stage} {ms:.1f}" for stage, ms in (best.stage_ms_per_batch or {}).items())
    print(f"\nms a batch, overlapping: {', '.join(stages)}\n{best.verdict}")
    if report.best_flags:
        print(f"Best here: feedline serve {report.best_flags}")


def heading(report: Report) -> str:
    first, varied = report.results[0], swept(report.results)
    data = "synthetic JPEGs" if report.synthetic else f"samples of {report.source!r}"
    fixed = [
        f"{title} {getattr(first, key)}"
        for key, title in _SWEPT.items()
        if key not in varied and getattr(first, key) is not None
    ]
    return (
        f"{report.recipe} on {first.samples:,} {data}\n"
        f"{', '.join([*fixed, f'cores {report.cores}'])}; medians of {report.rounds} rounds"
    )


def swept(results: Sequence[Result]) -> dict[str, str]:
    """The settings that differ between results, with their titles."""
    return {
        key: title
        for key, title in _SWEPT.items()
        if len({getattr(result, key) for result in results}) > 1
    }


def print_results(results: Sequence[Result]) -> None:
    columns: dict[str, Callable[[Result], str]] = {
        "images/s": lambda result: f"{result.images_per_second.median:,.0f}",
        "quartiles": lambda result: _quartiles(result.images_per_second, ",.0f"),
        "p50 ms": lambda result: f"{result.latency_p50_ms:.1f}",
        "p99 ms": lambda result: f"{result.latency_p99_ms:.1f}",
        "CPU ms/image": lambda result: f"{result.cpu_ms_per_image:.2f}",
    }
    varied = swept(results)
    table = Table(box=None, pad_edge=False)
    table.add_column("loader")
    for title in (*varied.values(), *columns):
        table.add_column(title, justify="right")
    table.add_column("engine")
    for result in results:
        table.add_row(
            result.loader,
            *(str(getattr(result, key)) for key in varied),
            *(cell(result) for cell in columns.values()),
            ", ".join(filter(None, (result.engine, result.transport))),
        )
    print()
    # A narrow terminal may wrap a line, but no figure is cut short.
    Console(markup=False, emoji=False, highlight=False, width=_WIDER_THAN_ANY_TABLE).print(table)
    ratios = [(result, result.feedline_ratio) for result in results if result.feedline_ratio]
    if ratios:
        print()
    for result, ratio in ratios:
        where = "".join(f", {title} {getattr(result, key)}" for key, title in varied.items())
        print(
            f"Feedline / {result.loader}{where}: {ratio.median:.2f}x "
            f"(quartiles {_quartiles(ratio, '.2f')})"
        )


def _quartiles(spread: Spread, form: str) -> str:
    return f"{spread.low:{form}}-{spread.high:{form}}"
