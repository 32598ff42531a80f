"""Randomness as a pure function of keys and counters.

Saved states depend on these exact values, so the results must never change. That is why NumPy's
random generators are not used.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint64]
Ids = NDArray[np.int64]

# These are arrays because NumPy converts a scalar on every use, which costs more than the
# arithmetic on a batch does.
_GOLDEN_GAMMA = np.array(0x9E3779B97F4A7C15, np.uint64)
_MULTIPLIERS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_SHIFTS = [np.array(bits, np.uint64) for bits in (30, 27, 31)]
_FEISTEL_ROUNDS = 8
# With fewer bits, a Feistel network makes some permutations more likely than others.
_MIN_BITS = 6


def key_of(*parts: int | str) -> int:
    """Hash numbers and names into a 64-bit key."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def mix(keys: Words, counters: ArrayLike) -> Words:
    """The outputs at index `counters` of the SplitMix64 streams seeded with `keys`."""
    offsets = np.array(counters, ndmin=1).astype(np.uint64) * _GOLDEN_GAMMA + _GOLDEN_GAMMA
    words: Words = keys + offsets
    words ^= words >> _SHIFTS[0]
    words *= _MULTIPLIERS[0]
    words ^= words >> _SHIFTS[1]
    words *= _MULTIPLIERS[1]
    words ^= words >> _SHIFTS[2]
    return words


def unit_floats(words: Words) -> NDArray[np.float64]:
    """Map random 64-bit words to floats that are uniform in [0, 1)."""
    return (words >> np.uint64(11)).astype(np.float64) * 2.0**-53


def permute(positions: ArrayLike, size: int, key: int | Words) -> Ids:
    """The values at `positions` in the permutation of `range(size)` that `key` selects.

    `key` may also be an array, with a key for each position.
    """
    start = np.atleast_1d(positions).astype(np.uint64)
    round_keys = mix(np.asarray(key, np.uint64), np.arange(_FEISTEL_ROUNDS)[:, None])
    round_keys = np.broadcast_to(round_keys, (_FEISTEL_ROUNDS, len(start)))
    bits = max(_MIN_BITS, (size - 1).bit_length())
    values = _feistel(start, bits, round_keys)
    # Cycle walking: a value that is out of range goes through the network again.
    outside = np.flatnonzero(values >= size)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, round_keys[:, outside])
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _feistel(values: Words, bits: int, round_keys: Words) -> Words:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64(2**right_bits - 1)
    for round_key in round_keys:
        left, right = right, (left + mix(round_key, right)) & np.uint64(2**left_bits - 1)
        left_bits, right_bits = right_bits, left_bits
    return np.asarray((left << np.uint64(right_bits)) | right)
