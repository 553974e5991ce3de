"""The Gaussian with a full covariance, squashed into the bounds."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._math import special
from tfpolicies.distributions.bounded import Bounded, estimated_kl
from tfpolicies.distributions.distribution import Distribution, require_same_spec
from tfpolicies.distributions.squashed_normal import SquashedNormal
from tfpolicies.distributions.transformed import Transformed
from tfpolicies.specs import Spec


class CorrelatedNormal(Bounded):
    """`bounds(loc + tril @ noise)`, written without the matrix operations that LiteRT lacks.

    Args:
        loc: `[..., D]`, with the whole batch shape.
        tril: `[..., D, D]`. What is above the diagonal is ignored.
        spec: A spec of `D` numbers, each with `low < high`.
        record: See `with_record`.
    """

    def __init__(
        self, loc: tf.Tensor, tril: tf.Tensor, spec: Spec, record: tf.Tensor | None = None
    ) -> None:
        self.loc, self.tril, self.noise_size = loc, tril, spec.size
        super().__init__(loc, dict(loc=loc, tril=tril, spec=spec, record=record))
        if not self.bounds.free.all():
            raise ValueError(f"a full covariance needs low < high in every dimension, got {spec}.")

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
        ranks = {"loc": 1, "tril": 2, "record": 2}
        return {key: tfp.util.ParameterProperties(event_ndims=ranks[key]) for key in ranks}

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return np.ones(self.noise_size, bool)

    def standard(self) -> Distribution:
        return SquashedNormal(tf.zeros_like(self.loc), 1.0, spec=self.spec)

    def _draw_unbounded(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        zeros = tf.zeros_like(self.loc)
        noise = zeros if noise is None else noise + zeros
        offset = tf.reduce_sum(self._lower() * noise[..., None, :], axis=-1)
        return self.loc, offset, self._log_density(noise)

    def _score_unbounded(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return self._log_density(self._solve((anchor - self.loc) + offset))

    def _solve(self, rest: tf.Tensor) -> tf.Tensor:
        """`tril^-1 @ rest`, by forward substitution."""
        solved = []
        for index in range(self.spec.size):
            column = self.tril[..., index:, index]
            solved.append(rest[..., :1] / column[..., :1])
            if index + 1 < self.spec.size:
                rest = rest[..., 1:] - column[..., 1:] * solved[-1]
        return tf.concat(solved, axis=-1)

    def _lower(self) -> tf.Tensor:
        return self.tril * np.tri(self.spec.size)

    def _log_scales(self) -> tf.Tensor:
        return tf.math.log(tf.abs(tf.reduce_sum(self.tril * np.eye(self.spec.size), axis=-1)))

    def _log_density(self, noise: tf.Tensor) -> tf.Tensor:
        return self._sum(special.normal_log_density(noise) - self._log_scales())

    def _marginal(self) -> SquashedNormal:
        return SquashedNormal(self.loc, tf.norm(self._lower(), axis=-1), spec=self.spec)

    def _entropy(self) -> tf.Tensor:
        marginal = self._marginal()
        return marginal.entropy() + self._sum(self._log_scales() - tf.math.log(marginal.scale))

    def _mean(self) -> tf.Tensor:
        return self._marginal().mean()

    def _variance(self) -> tf.Tensor:
        return self._marginal().variance()


@tfp.distributions.RegisterKL(CorrelatedNormal, CorrelatedNormal)
@tfp.distributions.RegisterKL(CorrelatedNormal, Transformed)
@tfp.distributions.RegisterKL(Transformed, CorrelatedNormal)
def _kl(p: Bounded, q: Bounded, name: str | None = None) -> tf.Tensor:
    require_same_spec(p, q)  # The shared bounds cancel, leaving the normals' KL.
    first, second = _as_correlated(p), _as_correlated(q)
    if first is None or second is None:
        return estimated_kl(p, q)
    columns = [first.loc - second.loc, *tf.unstack(first._lower(), axis=-1)]
    squares = sum(tf.square(second._solve(column)) for column in columns)
    return p._sum(0.5 * (squares - 1.0) + second._log_scales() - first._log_scales())


def _as_correlated(normal: Bounded) -> CorrelatedNormal | None:
    if isinstance(normal, CorrelatedNormal):
        return normal
    if not normal._is_normal:
        return None
    loc, scale = normal._broadcast()
    return CorrelatedNormal(loc, tf.linalg.diag(scale), normal.spec)
