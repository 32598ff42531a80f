"""Adding up the statuses of a server's processes, so that they read as one server's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

GPU_LOST_EXIT_STATUS = 3

_COUNTERS = ("samples_served", "bad_samples", "batches_shared", "cpu_seconds")
_CACHE_COUNTERS = ("hits", "misses")
_GAUGES = ("threads", "samples_per_second", "open_recipes", "shared_memory_bytes")
_CACHE_GAUGES = ("capacity", "used")


def counters_of(status: Mapping[str, Any]) -> dict[str, Any]:
    """The values that only grow."""
    cache = {name: status["cache"][name] for name in _CACHE_COUNTERS}
    return {name: status[name] for name in _COUNTERS} | cache


def combine(statuses: Sequence[Mapping[str, Any]], earlier: Counter[str]) -> dict[str, Any]:
    """`earlier` has the `counters_of` the processes that have ended."""
    totals = earlier.copy()
    for status in statuses:
        totals.update(counters_of(status))
        totals.update({name: status[name] for name in _GAUGES})
        totals.update({name: status["cache"][name] for name in _CACHE_GAUGES})
    return {
        "engine": "+".join(status["engine"] for status in statuses),
        **{name: totals[name] for name in (*_COUNTERS, *_GAUGES)},
        "cache": {name: totals[name] for name in (*_CACHE_GAUGES, *_CACHE_COUNTERS)},
        "clients": [client for status in statuses for client in status["clients"]],
    }
