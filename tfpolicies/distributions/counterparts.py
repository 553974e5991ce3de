"""KL divergences between our normals and TFP's own forms of them."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies.bijectors import Bounds, steps
from tfpolicies.distributions.squashed_normal import SquashedNormal
from tfpolicies.distributions.transformed import BoundedNormal

tfb, tfd = tfp.bijectors, tfp.distributions
# Around a bijector that is no composite tensor, TransformedDistribution makes its base class.
_TRANSFORMED = tfd.TransformedDistribution.__bases__[0]


def _as_ours(theirs: tfd.Distribution, ours: BoundedNormal) -> SquashedNormal:
    """The `SquashedNormal` that equals `theirs`, if that is over the same space as `ours`."""
    base, low, high = theirs, -np.inf, np.inf
    if not _is_diagonal_normal(base) and isinstance(base, _TRANSFORMED):
        found = steps.unchain(base.bijector)
        squash = found[0].bijector if len(found) == 1 and not found[0].inverted else None
        if isinstance(squash, Bounds):
            base, low, high = base.distribution, squash.low, squash.high
        elif isinstance(squash, tfb.Tanh):
            base, low, high = base.distribution, -1.0, 1.0
    if not _is_diagonal_normal(base):
        raise NotImplementedError(
            f"There is no KL between {ours.name} and {theirs.name}. Expected a "
            "MultivariateNormalDiag or an Independent(Normal, 1), alone or in a "
            "TransformedDistribution with Tanh or Bounds. For others, write it as a Transformed."
        )
    same = base.event_shape == ours.spec.shape and base.dtype == ours.bounds.dtype
    if not (same and np.all(ours.bounds.low == low) and np.all(ours.bounds.high == high)):
        raise ValueError(
            f"Expected distributions with the same shape, dtype and bounds, got {ours.spec} and "
            f"{base.dtype.name} {base.event_shape} from {low} to {high}."
        )
    return SquashedNormal(base.mean(), base.stddev(), spec=ours.spec)


def _is_diagonal_normal(distribution: tfd.Distribution) -> bool:
    if isinstance(distribution, tfd.Independent):
        inner = distribution.distribution
        return isinstance(inner, tfd.Normal) and distribution.event_shape.rank == 1
    return isinstance(distribution, tfd.MultivariateNormalDiag)


def _to_theirs(p: BoundedNormal, q: tfd.Distribution, name: str | None = None) -> tf.Tensor:
    return p.kl_divergence(_as_ours(q, p))


def _from_theirs(p: tfd.Distribution, q: BoundedNormal, name: str | None = None) -> tf.Tensor:
    return _as_ours(p, q).kl_divergence(q)


for _kind in (tfd.MultivariateNormalDiag, tfd.Independent, _TRANSFORMED):
    tfd.RegisterKL(BoundedNormal, _kind)(_to_theirs)
    tfd.RegisterKL(_kind, BoundedNormal)(_from_theirs)
