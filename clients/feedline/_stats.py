"""A loader's statistics, the diagnosis of its bottleneck, and its budget of bad samples."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline._sampling.schedule import Step
from feedline._transport.unpacking import ReceivedBatch
from feedline._warnings import warn
from feedline_protocol.errors import SampleError
from feedline_protocol.framing import text_of
from feedline_protocol.messages import BadSample
from feedline_protocol.recipe import Recipe

MIN_DEFAULT_BUDGET = 10
DEFAULT_BUDGET_FRACTION = 0.01
# A trainer that waits for less than this fraction of its time gains nothing from a faster loader.
NEGLIGIBLE_WAIT_FRACTION = 0.1

_ADVICE = {
    "storage": "reading the data. Copy it to a local disk, or make shards with `feedline pack`",
    "decode": "decoding. Give the server --cache, more --threads or a GPU, or add a server",
    "transform": "the recipe's ops. Give the server more --threads or a GPU, or add a server",
    "engine": (
        "DALI's decoding and ops. Give the server spare GPUs and leave out the trainer's, as with "
        "--device gpu:1,2. With a rank on every GPU, use --device gpu:all. Or add a server"
    ),
    "code": (
        "your own code in the server's workers. Replace a part of it with native ops, or give the "
        "server more cores, or more --code-workers if the code waits for I/O"
    ),
    "server": "the server's CPU, outside the engine. Give the server idle cores, or add a server",
    "network": "the network. Run a server on this host, or raise prefetch= if latency is high",
    "normalize": (
        "this process to convert uint8 images to floats. Pass compact=False if the link is fast, "
        "or convert them on the GPU, as PyTorch's device= does"
    ),
    "client": "work in this process. Move collate_fn's or transform's work into the recipe",
}


class Stats:
    def __init__(self, recipe: Recipe) -> None:
        self.counts = {"batches": 0, "samples": 0, "bad_samples": 0, "frame_bytes": 0}
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._skips_bad_samples = recipe.on_error == "skip"
        self._servers: Counter[str] = Counter()
        self._transports: Counter[str] = Counter()
        self._engine: str | None = None

    def record(self, step: Step, reply: ReceivedBatch, num_bad: int, waited: float) -> None:
        counts, seconds = self.counts, self.seconds
        skipped = num_bad if self._skips_bad_samples else 0
        counts["batches"] += 1
        counts["samples"] += int(np.count_nonzero(step.mask)) - skipped
        counts["bad_samples"] += num_bad
        counts["frame_bytes"] += reply.frame_bytes
        for stage, spent in reply.seconds.items():
            seconds[stage] += spent
        seconds["waiting"] += waited
        self._servers[reply.server] += 1
        self._transports[reply.transport] += 1
        self._engine = reply.engine

    def report(self) -> dict[str, Any]:
        bottleneck, explanation = find_bottleneck(self.seconds)
        return {
            **self.counts,
            "engine": self._engine,
            "transport": max(self._transports, key=self._transports.__getitem__, default=None),
            "batches_by_transport": dict(self._transports),
            "batches_by_server": dict(self._servers),
            "seconds": dict(self.seconds),
            "bottleneck": bottleneck,
            "verdict": explanation,
        }


def find_bottleneck(seconds: Mapping[str, float]) -> tuple[str | None, str]:
    """The stage that is the bottleneck, and an explanation with advice."""
    spent = defaultdict(float, seconds)
    blocked = spent["waiting"] + spent["client"]
    if not blocked + spent["trainer"]:
        return None, "No batch has been delivered yet."
    share = blocked / (blocked + spent["trainer"])
    if share < NEGLIGIBLE_WAIT_FRACTION:
        return "trainer", f"The trainer sets the pace: it waits {share:.0%} of its time for data."
    stage = "client"
    if spent["waiting"] > spent["client"]:
        spent["server"] = spent["read"] + spent["plan"]
        # The server and its engine use the same cores, so they count together against the waits.
        spent["cpu"] = spent["server"] + spent["engine"] + spent["code"]
        stage = max(("storage", "cpu", "network", "normalize"), key=spent.__getitem__)
    if stage == "cpu":
        stage = max(("engine", "server", "code"), key=spent.__getitem__)
    # "decode" and "transform" are parts of "engine" that omit its queueing time, so they are
    # compared only with each other, once "engine" is known to be the slowest stage.
    if stage == "engine" and spent["decode"] + spent["transform"]:
        stage = max(("decode", "transform"), key=spent.__getitem__)
    return stage, f"The trainer waits {share:.0%} of its time, mostly for {_ADVICE[stage]}."


class ErrorBudget:
    """Warns about each bad sample, and raises when this rank sees too many in one epoch."""

    def __init__(self, recipe: Recipe) -> None:
        self.rank_samples = 0
        """This rank's samples per epoch, the base of a fractional budget. Set by the loader."""
        self._budget = recipe.error_budget
        self._action = "Skipped" if recipe.on_error == "skip" else "Replaced"
        self._epoch = -1
        self._bad_ids: set[int] = set()

    def charge(self, step: Step, bad_samples: list[BadSample]) -> None:
        for sample in bad_samples:
            epoch = int(step.rows[sample.row, 0])
            if epoch != self._epoch:
                self._epoch, self._bad_ids = epoch, set()
            self._bad_ids.add(sample.id)
            warn(f"{self._action} the bad sample {describe_bad_sample(sample)}")
            if len(self._bad_ids) > (limit := self._limit()):
                raise SampleError(
                    f"{len(self._bad_ids)} samples of epoch {epoch} are bad, which is over the "
                    f"budget of {limit}. The last is {describe_bad_sample(sample)}. Check that "
                    "the data is complete, or raise the recipe's error_budget."
                )

    def _limit(self) -> int:
        if (budget := self._budget) is None:
            return max(MIN_DEFAULT_BUDGET, int(DEFAULT_BUDGET_FRACTION * self.rank_samples))
        return budget if isinstance(budget, int) else int(budget * self.rank_samples)


def describe_bad_sample(sample: BadSample) -> str:
    return f"{text_of(sample.name)!r} (id {sample.id}): {sample.reason}"
