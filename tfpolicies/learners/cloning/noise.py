"""Noise on logged actions, which keeps a flow or a mixture from fitting single ones."""

from __future__ import annotations

import numpy as np
import tree

from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Array, Nest, Spec


def require_fit(policy: Policy, scale: float) -> None:
    """Refuses noise that would change nothing, or make actions impossible."""
    has_floats = any(spec.is_continuous for spec in tree.flatten(policy.action_spec))
    if scale and (policy.bounds_paths or not has_floats):
        raise ValueError("noise_scale: it is for floating-point actions without bounds_key.")


def add(policy: Policy, actions: Nest, scale: float, random: np.random.Generator) -> Nest:
    """The actions with Gaussian noise of `scale` half widths, clipped to their bounds."""

    def shaken(spec: Spec, leaf: Array) -> Array:
        if not spec.is_continuous:
            return leaf
        deviation = scale * np.reshape(bounds_of(spec).half_width, spec.shape)
        noisy = leaf + deviation * random.standard_normal(leaf.shape, np.float32)
        return np.clip(noisy, spec.low, spec.high).astype(leaf.dtype)

    return policy.caller.spaces["action"].map(shaken, actions) if scale else actions
