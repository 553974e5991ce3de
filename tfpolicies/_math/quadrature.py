"""Fixed noise, for estimates that are the same in every call and every runtime."""

from __future__ import annotations

import functools
import statistics

import numpy as np
import numpy.typing as npt


@functools.cache
def stratified_noise(samples: int, size: int, batch_rank: int) -> npt.NDArray[np.float64]:
    """Normal quantiles of unit variance, `[samples, 1, ..., size]`, shuffled in each column."""
    levels = (np.arange(samples) + 0.5) / samples
    quantiles = np.array([statistics.NormalDist().inv_cdf(level) for level in levels])
    # RandomState's stream is frozen, so estimates are the same under every NumPy.
    order = np.random.RandomState(0).rand(samples, size).argsort(axis=0)
    noise = quantiles[order] / (quantiles.std() or 1.0)
    return noise.reshape(samples, *[1] * batch_rank, size)
