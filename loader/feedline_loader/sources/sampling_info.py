"""What a client must know about a source to compute the order that a recipe asks for."""

import numpy as np

from feedline_loader.sources.base import Source
from feedline_loader.sources.mix import parts_of
from feedline_protocol.framing import encode_rows
from feedline_protocol.messages import Runs
from feedline_protocol.sampling import Sampling


def describe_runs(source: Source, sampling: Sampling | None) -> tuple[Runs, ...]:
    """The runs of each part of the source, if it may be shuffled in windows."""
    parts = parts_of(source)
    if not (sampling and sampling.shuffle_window) and not any(p.prefers_window for p in parts):
        return ()
    one_run = np.zeros(1, np.int64)
    return tuple(
        Runs(encode_rows(one_run if p.run_starts is None else p.run_starts), p.prefers_window)
        for p in parts
    )
