"""Finding the best thread count, and then on a GPU the best share for its hardware decoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from feedline_server.cli.bench.results import Result, Setting

_DECODER_LOADS = (0.0, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0)
# Within the noise of a short run, fewer threads are better: the trainer needs cores too.
_AS_GOOD = 0.97


def tune(
    run: Callable[[Sequence[Setting]], list[Result]], start: Setting, cores: int
) -> tuple[list[Result], str]:
    """All that was measured, and the flags for `feedline serve`."""
    counts = sorted({max(1, cores * eighths // 8) for eighths in (1, 2, 4, 6, 8)})
    results = run([replace(start, threads=count) for count in counts])
    fastest = max(map(_rate, results))
    best = next(result for result in results if _rate(result) >= _AS_GOOD * fastest)
    flags = f"--threads {best.threads}"
    if "gpu" in best.engine:
        start = replace(start, threads=best.threads)
        by_load = run([replace(start, hw_decoder_load=load) for load in _DECODER_LOADS])
        flags += f" --hw-decoder-load {max(by_load, key=_rate).hw_decoder_load}"
        results += by_load
    return results, flags


def _rate(result: Result) -> float:
    return result.images_per_second.median
