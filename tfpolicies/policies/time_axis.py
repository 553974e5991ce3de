"""Specs with and without the leading axis of time that a window or a chunk has."""

from __future__ import annotations

import numpy as np

from tfpolicies._core.layout import working_dtype
from tfpolicies.specs import Spec


def one_step(spec: Spec, steps: int, name: str) -> Spec:
    """The spec of each of the `steps` entries along the first axis of the leaf `name`."""
    if spec.shape[:1] != (steps,):
        raise ValueError(f"policy: expected its {name} to be [{steps}, ...], got {spec.shape}.")
    low, high = spec.low[0], spec.high[0]
    if np.any(spec.low != low) or np.any(spec.high != high):
        raise ValueError(f"policy: expected the same bounds at each step of {name}, got {spec}.")
    return Spec(spec.shape[1:], spec.dtype, low, high, spec.kind)


def remembered(spec: Spec, steps: int) -> Spec:
    """The spec of a state that holds so many values, and starts as zeros."""
    shape, dtype = (steps, *spec.shape), working_dtype(spec)
    if spec.is_continuous:
        return Spec(shape, dtype)
    # From the bounds, an export for a small device knows that int32 will do.
    return Spec(shape, dtype, np.minimum(spec.low, 0), np.maximum(spec.high, 0))
