"""A report as a picture."""

import importlib.util
from pathlib import Path

from feedline_protocol.errors import MissingExtraError
from feedline_server.cli.bench.lane import BenchError
from feedline_server.cli.bench.results import Report
from feedline_server.cli.bench.table import heading, swept

_FORMATS = (".png", ".svg", ".pdf")
_OURS, _THEIRS = "#1f6fb4", "#a9b0b8"


def check_target(path: Path) -> None:
    """Before the run, so that no run is wasted."""
    if importlib.util.find_spec("matplotlib") is None:
        raise MissingExtraError.for_feature("--plot", "plot")
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir():
        raise BenchError(
            f"--plot takes a file ending in {' or '.join(_FORMATS)}, in a folder that exists, "
            f"not {str(path)!r}."
        )


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    results, varied = report.results, swept(report.results)
    rows = range(len(results))
    colours = [_THEIRS if result.feedline_ratio else _OURS for result in results]
    rates = [result.images_per_second for result in results]
    figure = Figure(figsize=(10, 1.7 + 0.42 * len(results)), layout="constrained")
    figure.suptitle(heading(report), parse_math=False, fontsize=11, wrap=True)
    speed, cost = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))

    whiskers = [[r.median - r.low for r in rates], [r.high - r.median for r in rates]]
    bars = speed.barh(rows, [rate.median for rate in rates], xerr=whiskers, color=colours)
    labels = [
        f"{result.images_per_second.median:,.0f}"
        + (f"  (Feedline {result.feedline_ratio.median:.2f}x)" if result.feedline_ratio else "")
        for result in results
    ]
    speed.bar_label(bars, labels, padding=4)
    speed.set_xlabel("images/s, with quartiles (more is better)")
    speed.set_xlim(0, 1.45 * max(rate.high for rate in rates))
    names = [
        ", ".join([result.loader, *(f"{t} {getattr(result, key)}" for key, t in varied.items())])
        for result in results
    ]
    speed.set_yticks(rows, names)
    speed.invert_yaxis()

    bars = cost.barh(rows, [result.cpu_ms_per_image for result in results], color=colours)
    cost.bar_label(bars, fmt="%.2f", padding=4)
    cost.set_xlabel("CPU ms an image (less is better)")
    cost.margins(x=0.2)
    for axes in (speed, cost):
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise BenchError(f"Cannot write {str(path)!r}: {error.strerror}.") from None
