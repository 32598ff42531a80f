"""What a client must know about a source to compute the order that a recipe asks for."""

import operator

import msgspec
import numpy as np

from feedline_loader.sources.base import Source
from feedline_loader.sources.mix import parts_of
from feedline_loader.sources.sampling.splits import find_members
from feedline_loader.sources.sampling.values import LABEL, WEIGHT, ValueReader
from feedline_protocol.errors import RecipeError
from feedline_protocol.framing import encode_rows, sendable
from feedline_protocol.messages import DatasetInfo, PerSample, Runs
from feedline_protocol.sampling import Sampling
from feedline_protocol.window import DEFAULT_WINDOW

_PROBED_LABELS = 1000
# With this many independent draws for each class, a window has about 98% of the classes.
_DRAWS_PER_CLASS = 4


class SamplingInfo(msgspec.Struct, frozen=True):
    """The fields of `DatasetInfo` that a recipe's splits and `Sampling` need."""

    members: bytes
    labels: bytes
    weights: bytes
    runs: tuple[Runs, ...]
    warnings: tuple[str, ...]

    def added_to(self, info: DatasetInfo, buckets: bytes = b"") -> DatasetInfo:
        return msgspec.structs.replace(
            info,
            labels=self.labels,
            runs=self.runs,
            per_sample=PerSample(self.members, self.weights, buckets),
            warnings=(*info.warnings, *self.warnings),
        )


def read_sampling_info(reader: ValueReader, sampling: Sampling | None) -> SamplingInfo:
    """May read a column of every sample, which can take minutes."""
    members, warnings = _read_members(reader)
    labels = weights = b""
    if sampling and sampling.weights == "balanced":
        values = reader.read("label", LABEL, option := 'weights="balanced"')
        warnings += reader.left_out_warnings(values, "label", option)
        labels = encode_rows(values)
    elif sampling and isinstance(column := sampling.weights, str):
        values = reader.read(column, WEIGHT, option := f"weights={column!r}")
        warnings += reader.left_out_warnings(values, column, option)
        if (invalid := np.flatnonzero((values < 0) | np.isinf(values))).size:
            raise RecipeError(
                f"{option} needs finite numbers from 0 up, but {reader.name(invalid[0])!r} has "
                f"{values[invalid[0]]:g}."
            )
        weights = np.nan_to_num(values).astype("<f8").tobytes()
    runs = _describe_runs(reader.source, sampling)
    return SamplingInfo(members, labels, weights, runs, tuple(map(sendable, warnings)))


def _read_members(reader: ValueReader) -> tuple[bytes, list[str]]:
    """A bit for each sample, which is 0 if a split that depends on the data leaves it out."""
    parts = reader.parts()
    if not any(part.spec.split and part.spec.split.reads_data for part in parts):
        return b"", []
    masks, all_warnings = [], []
    for part in parts:
        mask = np.ones(part.source.count, bool)
        if mask.size and (split := part.spec.split) and split.reads_data:
            mask, warnings = find_members(part, split)
            all_warnings += warnings
        masks.append(mask)
    return np.packbits(np.concatenate(masks)).tobytes(), all_warnings


def _describe_runs(source: Source, sampling: Sampling | None) -> tuple[Runs, ...]:
    """The runs of each part of the source, if it may be shuffled in windows."""
    parts = parts_of(source)
    if not (sampling and sampling.shuffle_window) and not any(p.prefers_window for p in parts):
        return ()
    one_run = np.zeros(1, np.int64)
    return tuple(
        Runs(
            encode_rows(one_run if part.run_starts is None else part.run_starts),
            part.prefers_window,
            b"" if part.run_sizes is None else encode_rows(part.run_sizes),
            part.max_default_window,
            _sorted_labels_warning(part, sampling.shuffle_window if sampling else None),
        )
        for part in parts
    )


def _sorted_labels_warning(source: Source, window: int | None) -> str:
    """Checked only where the window is the default order, which the user may not know of."""
    has_labels = source.count and source.num_classes and "label" in source.columns()
    if not source.prefers_window or not has_labels:
        return ""
    assert source.run_starts is not None
    # Random places, because evenly spaced ones could be in step with the classes.
    ids = np.random.default_rng(0).integers(max(1, source.count - 1), size=_PROBED_LABELS)
    labels, following = (
        [np.asarray(label).tobytes() for label in source.read(each, ["label"]).columns["label"]]
        for each in (ids, (ids + 1) % source.count)
    )
    classes = len(set(labels))
    change_rate = np.mean(list(map(operator.ne, labels, following)))
    chance_rate = np.mean(list(map(operator.ne, labels, reversed(following))))
    window = window or min(DEFAULT_WINDOW, source.max_default_window)
    # Each row group in a window, and each change of class within one, is a new draw of a class.
    draws = window * (len(source.run_starts) / source.count + change_rate)
    if change_rate >= chance_rate / 2 or draws >= _DRAWS_PER_CLASS * classes:
        return ""
    return (
        f"The rows are stored sorted by class and are shuffled in windows of {window:,}, so a "
        "batch has only some of the classes, which harms training. Write the rows in a random "
        "order, or pass Sampling(shuffle_window=0) if the data fits in the server's --window-memory"
    )
