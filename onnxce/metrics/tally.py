"""Counts for the few keys that occur among very many: a row of sorted keys, and rows of sums below it."""

import numpy as np

from onnxce.dtypes import Array


def tallied(keys: Array, *weights: Array) -> Array:
    order = np.argsort(keys, kind="stable")  # Quick for two sorted runs, as in a merge.
    ordered = keys[order]
    starts = np.flatnonzero(np.diff(ordered, prepend=-1))
    return np.array([ordered[starts], *(np.add.reduceat(each[order], starts, dtype=float) for each in weights)], float)


def merged(*tallies: Array | float) -> Array | float:
    """A number stands for an empty tally."""
    arrays = [each for each in tallies if isinstance(each, np.ndarray)]
    return tallied(*np.concatenate(arrays, axis=1)) if arrays else 0.0
