"""From rounds to figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline_server.cli.bench.lane import Lane


@dataclass(frozen=True)
class Setting:
    batch_size: int
    threads: int | None = None
    clients: int = 1
    hw_decoder_load: float | None = None


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    """The first quartile, as `high` is the third."""
    high: float
    rounds: list[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        median, low, high = np.percentile(values, [50, 25, 75]).tolist()
        return cls(median, low, high, list(values))


@dataclass(frozen=True)
class Result:
    loader: str
    samples: int
    batch_size: int
    threads: int
    clients: int
    engine: str
    transport: str | None
    images_per_second: Spread
    latency_p50_ms: float
    latency_p99_ms: float
    batches_timed: int
    cpu_ms_per_image: float
    feedline_ratio: Spread | None
    """Feedline's rate over this loader's, round by round."""
    hw_decoder_load: float | None = None
    stage_ms_per_batch: dict[str, float] | None = None
    bottleneck: str | None = None
    verdict: str | None = None


@dataclass(frozen=True)
class Report:
    source: str | None
    synthetic: bool
    recipe: str
    cores: int
    rounds: int
    results: list[Result]
    version: int = 1
    best_flags: str | None = None


def result_of(lane: Lane, setting: Setting, feedline: Lane | None = None) -> Result:
    rates = [each.images_per_second for each in lane.rounds]
    waits = [1000 * wait for each in lane.rounds for wait in each.waits]
    p50, p99 = np.percentile(waits, [50, 99]).tolist()
    ratio = None
    if feedline is not None:
        pairs = zip(feedline.rounds, rates, strict=True)
        ratio = Spread.of([ours.images_per_second / theirs for ours, theirs in pairs])
    facts = lane.facts
    return Result(
        loader=lane.name,
        samples=(feedline or lane).facts["samples"],
        batch_size=setting.batch_size,
        threads=facts["threads"],
        clients=setting.clients,
        engine=facts["engine"],
        transport=facts.get("transport"),
        images_per_second=Spread.of(rates),
        latency_p50_ms=p50,
        latency_p99_ms=p99,
        batches_timed=len(waits),
        cpu_ms_per_image=1000 * float(np.median([r.cpu_seconds_an_image for r in lane.rounds])),
        feedline_ratio=ratio,
        hw_decoder_load=setting.hw_decoder_load,
        stage_ms_per_batch=facts.get("stage_ms_per_batch"),
        bottleneck=facts.get("bottleneck"),
        verdict=facts.get("verdict"),
    )
