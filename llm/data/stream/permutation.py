"""Pseudo-random permutations that are computed for the indices asked for, without a table.

They use integer arithmetic alone, so they are the same on every machine and with every version of numpy. Stored runs
resume in the order that they give, so no constant here may ever change.
"""

import numpy as np

_NUM_ROUNDS = 4  # of the Feistel network; each round changes both halves


def hash_integers(values: np.ndarray, key: np.ndarray | int) -> np.ndarray:
    """Hash each non-negative integer to 64 bits, with SplitMix64's mixing function."""
    state = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def shuffled_range(size: int, key: int) -> np.ndarray:
    """Return a whole permutation of `range(size)`."""
    return np.argsort(hash_integers(np.arange(size), key))  # the hash is one-to-one, so there are no ties


def permute(indices: np.ndarray, size: np.ndarray | int, key: np.ndarray | int) -> np.ndarray:
    """Return where a permutation of `range(size)` sends each index. `size` and `key` may differ for each index.

    A Feistel network permutes the cells of a grid that is a little larger than `size`. An index that lands beyond
    `size` goes through it again ("cycle walking").
    """
    sizes = np.broadcast_to(size, indices.shape)
    keys = np.broadcast_to(np.asarray(key, np.uint64), indices.shape)
    result = indices.astype(np.int64)
    todo = np.arange(len(indices))
    while len(todo):
        result[todo] = _feistel(result[todo], sizes[todo], keys[todo])
        todo = todo[result[todo] >= sizes[todo]]
    return result


def _feistel(indices: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    height = np.ceil(np.sqrt(sizes)).astype(np.int64)
    width = -(-sizes // height)
    row, column = np.divmod(indices, width)

    def shift(values: np.ndarray, number: int) -> np.ndarray:
        return (hash_integers(values * 2 * _NUM_ROUNDS + number, keys) >> np.uint64(2)).astype(np.int64)

    for round_index in range(_NUM_ROUNDS):
        row = (row + shift(column, 2 * round_index)) % height
        column = (column + shift(row, 2 * round_index + 1)) % width
    return row * width + column
