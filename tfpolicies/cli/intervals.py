"""The mean over runs, and its 95% Student-t interval."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike


def mean_and_margin(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The mean over axis 0, and t s / sqrt(n), half the interval's width: NaN for one sample."""
    values = np.asarray(samples, np.float64)
    count, mean = len(values), values.mean(axis=0)
    if count == 1:
        return mean, np.full_like(mean, np.nan)
    return mean, _critical_value(count - 1) * values.std(axis=0, ddof=1) / math.sqrt(count)


@functools.cache
def _critical_value(freedom: int) -> float:
    """The t with P(|T| < t) = 0.95. The angle atan(T / sqrt(n)) has the density cos^(n - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
