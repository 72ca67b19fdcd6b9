"""The order of the samples: pure functions that need no table.

A resumed run relies on them giving the same values in every release, so they use integer arithmetic only, and none
of numpy's generators.
"""

import math
from collections.abc import Sequence

import numpy as np

_ROUNDS = 8
_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio


def shuffled(positions: Sequence[int], count: int, seed: int) -> np.ndarray:
    """The window at each position of a run. Every `count` positions are an epoch: a new permutation of the windows."""
    epochs, windows = np.divmod(np.array(positions, np.uint64), np.uint64(count))
    keys = _mix(_mix(np.array([seed % 2**64], np.uint64)) + epochs)
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    # The network permutes a power of four. Applying it again to what lands outside keeps it a permutation.
    pending = np.arange(len(windows))
    while len(pending):
        windows[pending] = _feistel(windows[pending], keys[pending], half_bits)
        pending = pending[windows[pending] >= np.uint64(count)]
    return windows.astype(np.int64)


def spread(indices: Sequence[int], count: int) -> np.ndarray:
    """A fixed permutation of `count` windows whose first few, however many, lie evenly: golden-ratio strides."""
    stride = count * _GOLDEN >> 64
    while math.gcd(stride, count) > 1:
        stride += 1
    return np.array([int(index) * stride % count for index in indices], np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for number in range(_ROUNDS):
        # Adding, where the textbook has xor, reaches the odd permutations too.
        left, right = right, (left + _mix(keys ^ right ^ np.uint64(number << 56))) & mask
    return left << shift | right


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64: each input bit flips about half of the output bits."""
    x = x + np.uint64(_GOLDEN)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
