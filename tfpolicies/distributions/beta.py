"""The Beta distribution, scaled to the bounds."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tfpolicies._core import rows
from tfpolicies._math import special
from tfpolicies.bijectors.bounds import Bounds
from tfpolicies.distributions.bounded import Bounded, Sample, Source, make_source, require_positive
from tfpolicies.distributions.distribution import Distribution, declare
from tfpolicies.specs import Spec, TensorLike

_ATTEMPTS = 3
_BOOSTS = 4
_NOISE_PER_GAMMA = 3 * _ATTEMPTS + 2 * _BOOSTS


class Beta(Bounded):
    """`low + (high - low) * x` for `x ~ Beta(alpha, beta)`, with reparameterised samples.

    It works on `u = logit(x) / 2`, which the bounds' tanh maps back, so that values on a
    bound score finitely. The greedy action is the mode, or the midpoint where both
    concentrations are at most 1.

    Args:
        alpha: The concentration that pulls towards `high`, `[..., D]`.
        beta: The one that pulls towards `low`, broadcast with `alpha`.
        low: Constant finite lower bounds, a scalar or `[D]`.
        high: Constant finite upper bounds, likewise.
        spec: In place of `low` and `high`, a spec of `D` numbers.
        record: See `with_record`.
        name: The distribution's name.
    """

    _parameter_properties = declare(alpha=1, beta=1, record=2)

    def __init__(
        self,
        alpha: TensorLike,
        beta: TensorLike,
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        *,
        spec: Spec | None = None,
        record: tf.Tensor | None = None,
        name: str | None = None,
    ) -> None:
        source, own = make_source(LogitBeta, alpha, beta, low, high, spec)
        self.alpha, self.beta = source.alpha, source.beta
        given = dict(alpha=self.alpha, beta=self.beta, low=low, high=high, spec=spec)
        super().__init__(source, own, record=record, name=name, parameters=given)
        if not np.isfinite([self.bounds.low, self.bounds.high]).all():
            raise ValueError(f"expected finite bounds in every dimension, got {self.spec}.")

    def standard(self) -> Distribution:
        ones = tf.ones_like(self.alpha + self.beta)
        return self.copy(alpha=ones, beta=ones, record=None)


@dataclasses.dataclass(eq=False)
class LogitBeta(Source):
    """`logit(x) / 2` for `x ~ Beta(alpha, beta)`. Its formulas hold for finite bounds."""

    alpha: tf.Tensor
    beta: tf.Tensor
    ranks: ClassVar = {"alpha": 1, "beta": 1}
    is_smooth, has_independent_elements = False, True

    def __post_init__(self) -> None:
        require_positive(self.alpha, "alpha")
        require_positive(self.beta, "beta")
        self.noise_size = 2 * _NOISE_PER_GAMMA * self.free.shape[-1]

    def draw(self, noise: tf.Tensor | None) -> Sample:
        if noise is None:
            up, down = (tf.math.log(tf.maximum(c - 1.0, 1e-6)) for c in (self.alpha, self.beta))
        else:
            shape = [*rows.shape_of(noise)[:-1], self.free.shape[-1], 2 * _NOISE_PER_GAMMA]
            halves = tf.split(tf.reshape(noise, shape), 2, axis=-1)
            up, down = map(_log_gamma_sample, (self.alpha, self.beta), halves)
        point = 0.5 * (up - down)
        zero = tf.zeros_like(point)
        return point, zero, self.score(point, zero)

    def score(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        fall = _fall_from_peak(self.alpha, self.beta, 2.0 * (anchor + offset))
        return self.sum(special.LOG_2 - fall - _log_spread(self.alpha, self.beta))

    def entropy(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        a, b, remainder = self.alpha, self.beta, special.digamma_remainder
        total = a + b
        width = bounds.high.astype(np.float64) - bounds.low
        return self.sum(
            _log_spread(a, b)
            + tf.math.log(a / total * (b / total))
            + (a - 1.0) * remainder(a)
            + (b - 1.0) * remainder(b)
            - (total - 2.0) * remainder(total)
            + np.log(np.where(bounds.free, width, 1.0))
        )

    def mean(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        return bounds.forward(0.5 * tf.math.log(self.alpha / self.beta))

    def variance(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        total = self.alpha + self.beta
        width = bounds.high.astype(np.float64) - bounds.low
        return (self.alpha / total) * (self.beta / total) / (total + 1.0) * np.square(width)

    def standard(self, shape: list[rows.Size]) -> Source:
        ones = tf.ones(shape, self.dtype)
        return LogitBeta(ones, ones, free=self.free)

    def exact_kl(self, p: Source, q: Source) -> tf.Tensor | None:
        if not (isinstance(p, LogitBeta) and isinstance(q, LogitBeta)):
            return None
        remainder = special.digamma_remainder
        of_total = remainder(p.alpha + p.beta)
        return p.sum(
            _fall_from_peak(q.alpha, q.beta, tf.math.log(p.alpha / p.beta))
            + (_log_spread(q.alpha, q.beta) - _log_spread(p.alpha, p.beta))
            + (p.alpha - q.alpha) * (of_total - remainder(p.alpha))
            + (p.beta - q.beta) * (of_total - remainder(p.beta))
        )


# The textbook formulas subtract log-gammas far larger than their result. These two split
# the density of logit(x), exp(-fall - log_spread), into parts where nothing large cancels.
def _fall_from_peak(a: tf.Tensor, b: tf.Tensor, logit: tf.Tensor) -> tf.Tensor:
    softplus = special.softplus
    peak = tf.math.log(a / b)
    far = a * (softplus(-logit) - softplus(-peak)) + b * (softplus(logit) - softplus(peak))
    # Near the peak it is (a + b) times a Bernoulli's cumulant series.
    distance = logit - peak
    w = tf.clip_by_value(distance, -0.2, 0.2)
    total = a + b
    variance, skew = (a / total) * (b / total), (b - a) / total
    terms = (
        1 / 2,
        skew / 6,
        (1.0 - 6.0 * variance) / 24,
        skew * (1.0 - 12.0 * variance) / 120,
        (1.0 - 30.0 * variance + 120.0 * tf.square(variance)) / 720,
    )
    near = total * variance * tf.square(w) * special.polynomial(terms, w)
    return tf.where(tf.abs(distance) < 0.2, near, far)


def _log_spread(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    remainder = special.stirling_remainder
    stirling = remainder(a) + remainder(b) - remainder(a + b)
    return special.HALF_LOG_2PI + 0.5 * tf.math.log(1.0 / a + 1.0 / b) + stirling


def _log_gamma_sample(shape: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """The log of a Gamma(shape) sample, by Marsaglia and Tsang's method with no loop.

    It samples `Gamma(shape + 4)` and steps down. At that shape three attempts all fail
    once in a million, and the gradient loses almost nothing by ignoring the rejections.
    """
    pairs = tf.stack(tf.split(noise[..., _ATTEMPTS:], 2, axis=-1), axis=-1)
    tests, boosts = tf.split(special.exponential(pairs), [_ATTEMPTS, _BOOSTS], axis=-1)
    d = shape + (_BOOSTS - 1 / 3)
    t = tf.maximum(noise[..., :_ATTEMPTS] * tf.math.rsqrt(9.0 * d)[..., None], -0.999)
    log_root = tf.math.log1p(t)
    exact = t * special.polynomial((1.0, -1 / 2, 1 / 3), t) - log_root
    series = tf.square(tf.square(t)) * special.polynomial((1 / 4, -1 / 5, 1 / 6), t)
    accepted = 3.0 * d[..., None] * tf.where(tf.abs(t) < 0.1, series, exact) < tests
    chosen = log_root[..., -1]
    for attempt in reversed(range(_ATTEMPTS - 1)):
        chosen = tf.where(accepted[..., attempt], log_root[..., attempt], chosen)
    step_down = tf.reduce_sum(boosts / (shape[..., None] + np.arange(_BOOSTS)), axis=-1)
    return tf.math.log(d) + 3.0 * chosen - step_down
