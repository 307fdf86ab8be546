"""A seeded permutation that is the same on every machine and in every release."""

import hashlib

import numpy as np


def shuffled(positions: np.ndarray, count: int, key: str) -> np.ndarray:
    """Applies a permutation of range(count), seeded by `key`, to `positions`.

    It is a Feistel network, so it takes no memory, costs the same at any step, and doesn't depend on a
    library's random generator. A value that lands past `count` goes through again.
    """
    half = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    mask = np.uint64(2 ** int(half) - 1)
    round_keys = np.frombuffer(hashlib.sha384(key.encode()).digest(), "<u8")
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << half) | right
        pending = values >= count
    return values.astype(np.int64)
