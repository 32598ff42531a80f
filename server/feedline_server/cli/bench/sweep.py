"""Measuring a list of settings, and searching for the fastest setting."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from feedline import Recipe
from feedline_server.cli.bench.feedline_client import FeedlineLoader, ServerSettings
from feedline_server.cli.bench.results import Result, Setting, summarize
from feedline_server.cli.bench.rounds import LoaderProcess, RoundLength, RoundRunner, TimedLoader
from feedline_server.cli.bench.workload import Workload, workload_for

# The hardware decoder's share is searched in percent: coarsely, then around the best so far.
_COARSE_LOADS = range(0, 101, 20)
_FINE_LOAD_OFFSETS = range(-12, 13, 4)
# A rate above this fraction of the fastest counts as a tie, since short runs are noisy. A tie goes
# to the setting with the fewest threads, because the trainer needs cores too.
_TIE_FRACTION = 0.97


def compare(
    recipe: Recipe,
    baselines: Mapping[str, Callable[[Workload], TimedLoader]],
    settings: Sequence[Setting],
    server: ServerSettings,
    rounds: int,
    length: RoundLength,
) -> list[Result]:
    """For each setting, Feedline's result followed by each baseline's."""

    def start_loaders(runner: RoundRunner, setting: Setting) -> list[LoaderProcess]:
        swept = {"threads": setting.threads, "hw_decoder_load": setting.hw_decoder_load}
        overrides = {name: value for name, value in swept.items() if value is not None}
        # What earlier runs left in the user's cache folder must not change the result.
        defaults = {} if server.address else {"cache_dir": f"{scratch}/cache"}
        configured = replace(server, options={**defaults, **server.options, **overrides})
        batched = recipe.replace(batch_size=setting.batch_size)
        processes = [
            runner.add("feedline", partial(FeedlineLoader, batched, configured, setting.clients))
        ]
        if workload is not None:
            same = replace(workload, batch_size=setting.batch_size)
            same = same.match_server(processes[0].details)
            processes += [runner.add(name, partial(make, same)) for name, make in baselines.items()]
        return processes

    # With baselines, run one setting at a time, so that each framework is in memory only once.
    groups = [[setting] for setting in settings] if baselines else [list(settings)]
    results = []
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as scratch:
        workload = workload_for(recipe, Path(scratch)) if baselines else None
        for group in groups:
            with RoundRunner(rounds, length) as runner:
                started = [(setting, start_loaders(runner, setting)) for setting in group]
                runner.run()
            for setting, (feedline, *others) in started:
                results.append(summarize(feedline, setting))
                results += [summarize(process, setting, feedline) for process in others]
    return results


def tune(
    run: Callable[[Sequence[Setting]], list[Result]], start: Setting, cores: int
) -> tuple[list[Result], str]:
    """Find the best thread count and then, on a GPU, the best hardware decoder load.

    Returns every result, and the best flags for `feedline serve`.
    """
    thread_counts = sorted({max(1, cores * eighths // 8) for eighths in (1, 2, 4, 6, 8)})
    results = run([replace(start, threads=count) for count in thread_counts])
    fastest = max(map(_median_rate, results))
    best = next(result for result in results if _median_rate(result) >= _TIE_FRACTION * fastest)
    flags = f"--threads {best.threads}"
    if "gpu" in best.engine:
        start, percents = replace(start, threads=best.threads), list(_COARSE_LOADS)
        for _ in ("coarse", "fine"):
            by_load = run([replace(start, hw_decoder_load=percent / 100) for percent in percents])
            results += by_load
            load = max(by_load, key=_median_rate).hw_decoder_load or 0.0
            nearby = (round(load * 100) + offset for offset in _FINE_LOAD_OFFSETS)
            percents = [percent for percent in nearby if 0 <= percent <= 100]
        flags += f" --hw-decoder-load {load}"
    return results, flags


def _median_rate(result: Result) -> float:
    return result.images_per_second.median
