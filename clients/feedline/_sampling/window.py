"""Shuffling in windows: an order that reads storage in runs, which are shards or row groups.

A source's runs are shuffled and joined into one sequence, which is cut into a few streams. Each
window takes the next block of every stream, and shuffles those samples. So every stream is read
from start to end, and a window mixes several runs however long they are.

Saved states depend on this order, so neither the algorithm nor its constants may change.
"""

import numpy as np

from feedline_protocol.keyed import Ids, Words, key_of, mix, permute
from feedline_protocol.window import Storage, Window

_STREAMS = 16
# A server that reads whole runs holds one in memory for each stream, so it gets fewer streams.
_STREAMS_OF_WHOLE_RUNS = 4


class WindowedPermutation:
    """One pass over `members`, which are sorted sample ids and may repeat. None means all ids."""

    def __init__(self, window: Window, members: Ids | None, key: int) -> None:
        self._members = members
        self._key = np.array([key], np.uint64)
        self._sources = [
            _Streams(storage, members, window.size, key_of("source", key, number))
            for number, storage in enumerate(window.sources)
        ]
        self._lengths = np.concatenate([np.diff(source.cuts) for source in self._sources])
        self._starts = np.concatenate([source.cuts[:-1] for source in self._sources])
        streams = [len(source.cuts) - 1 for source in self._sources]
        self._source_of_stream = np.repeat(np.arange(len(streams)), streams)
        # The size counts stored samples, since a server also reads those that a subset leaves out.
        stored = sum(source.stored for source in self._sources)
        self._windows = int(np.clip(-(-stored // window.size), 1, self._lengths.sum()))

    def ids(self, positions: Ids) -> Ids:
        streams, offsets = self._locate(positions)
        indices = self._starts[streams] + offsets
        numbers = self._source_of_stream[streams]
        for number in np.unique(numbers).tolist():
            chosen = numbers == number
            indices[chosen] = self._sources[number].member_indices(indices[chosen])
        return indices if self._members is None else self._members[indices]

    def _locate(self, positions: Ids) -> tuple[Ids, Ids]:
        """Each position's stream, and its offset in that stream."""
        # Blocks are rounded down, so this estimate may be too low, but never too high.
        windows = positions * self._windows // self._lengths.sum()
        while (is_later := self._block_starts(windows + 1).sum(1) <= positions).any():
            windows = windows + is_later
        starts = self._block_starts(windows)
        lengths = self._block_starts(windows + 1) - starts
        ends = lengths.cumsum(1)
        places = _permute_each(positions - starts.sum(1), ends[:, -1], mix(self._key, windows))
        streams = (ends <= places[:, None]).sum(1)
        chosen = np.arange(len(positions)), streams
        return streams, starts[chosen] + places - (ends - lengths)[chosen]

    def _block_starts(self, windows: Ids) -> Ids:
        """For each window and each stream, the offset of the window's block in the stream."""
        return np.asarray(windows[:, None] * self._lengths // self._windows)


class _Streams:
    """The members of one source as a sequence of shuffled runs, which `cuts` divides."""

    def __init__(self, storage: Storage, members: Ids | None, window_size: int, key: int) -> None:
        bounds = storage.bounds if storage.is_windowed else storage.bounds[[0, -1]]
        firsts = bounds if members is None else np.searchsorted(members, bounds)
        self._key = np.array([key], np.uint64)
        runs = np.flatnonzero(np.diff(firsts))
        runs = runs[np.argsort(mix(self._key, runs))]
        stored = (storage.sizes if storage.is_windowed else np.diff(bounds))[runs]
        self.stored = int(stored.sum()) * storage.is_windowed
        self._firsts, self._lengths = firsts[runs], np.diff(firsts)[runs]
        self._starts = np.append(0, self._lengths.cumsum())
        self._count = int(self._starts[-1])
        if storage.is_windowed and not storage.reads_whole_runs:
            self.cuts = np.arange(_STREAMS + 1) * self._count // _STREAMS
            # Without this, a source with one run would have the same windows in every epoch.
            self._rotation = key % max(1, self._count)
            self._is_shuffled = np.zeros(len(runs), bool)
            return
        # No run is cut, or it would be read at the start of one stream and the end of another.
        even = np.arange(_STREAMS_OF_WHOLE_RUNS + 1) * self._count // _STREAMS_OF_WHOLE_RUNS
        self.cuts = self._starts[np.searchsorted(self._starts[:-1] + self._lengths // 2, even)]
        self.cuts[-1] = self._count
        self._rotation = 0
        # A long run lasts for several windows. It is in memory anyway, so all of it is shuffled.
        is_long = stored * _STREAMS > window_size
        self._is_shuffled = is_long | (not storage.is_windowed)

    def member_indices(self, indices: Ids) -> Ids:
        """Maps indices into this sequence to indices into the members."""
        indices = (indices + self._rotation) % self._count
        runs = np.searchsorted(self._starts, indices, side="right") - 1
        offsets = indices - self._starts[runs]
        chosen = self._is_shuffled[runs]
        keys = mix(~self._key, runs[chosen])
        offsets[chosen] = _permute_each(offsets[chosen], self._lengths[runs[chosen]], keys)
        return np.asarray(self._firsts[runs] + offsets)


def _permute_each(positions: Ids, sizes: Ids, keys: Words) -> Ids:
    """`permute` with a size for each position."""
    values = np.empty_like(positions)
    for size in np.unique(sizes).tolist():
        chosen = sizes == size
        values[chosen] = permute(positions[chosen], size, keys[chosen])
    return values
