"""The sources that have no public distribution of their own: correlated normals and mixtures."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tfpolicies._core import rows
from tfpolicies._math import special
from tfpolicies._math.quadrature import stratified_noise
from tfpolicies.bijectors.bounds import Bounds
from tfpolicies.distributions.bounded import ESTIMATE_SAMPLES, Normal, Points, Sample, Source

_SAMPLES_PER_COMPONENT = 32


@dataclasses.dataclass(eq=False)
class CorrelatedNormal(Source):
    """`loc + tril @ noise`, written without the matrix operations that LiteRT lacks.

    Attributes:
        loc: `[..., D]`, with the whole batch shape.
        tril: `[..., D, D]`. What is above the diagonal is ignored.
    """

    loc: tf.Tensor
    tril: tf.Tensor
    ranks: ClassVar = {"loc": 1, "tril": 2}

    def __post_init__(self) -> None:
        if not tf.is_tensor(self.free) and not self.free.all():
            raise ValueError("a full covariance needs low < high in every dimension.")
        self.noise_size = self.free.shape[-1]

    def draw(self, noise: tf.Tensor | None) -> Sample:
        zeros = tf.zeros_like(self.loc)
        noise = zeros if noise is None else noise + zeros
        offset = tf.reduce_sum(self._lower() * noise[..., None, :], axis=-1)
        return self.loc, offset, self._log_density(noise)

    def score(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return self._log_density(self._solve((anchor - self.loc) + offset))

    def entropy(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        marginal = self._marginal()
        correlation = self.sum(self._log_scales() - tf.math.log(marginal.scale))
        return marginal.entropy(bounds, batch_rank) + correlation

    def mean(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        return self._marginal().mean(bounds, batch_rank)

    def variance(self, bounds: Bounds, batch_rank: int) -> tf.Tensor:
        return self._marginal().variance(bounds, batch_rank)

    def exact_kl(self, p: Source, q: Source) -> tf.Tensor | None:
        p, q = _as_correlated(p), _as_correlated(q)
        if not (isinstance(p, CorrelatedNormal) and isinstance(q, CorrelatedNormal)):
            return None
        columns = [p.loc - q.loc, *tf.unstack(p._lower(), axis=-1)]
        squares = sum(tf.square(q._solve(column)) for column in columns)
        return p.sum(0.5 * (squares - 1.0) + q._log_scales() - p._log_scales())

    def _marginal(self) -> Normal:
        return Normal(self.loc, tf.norm(self._lower(), axis=-1), free=self.free)

    def _solve(self, rest: tf.Tensor) -> tf.Tensor:
        """`tril^-1 @ rest`, by forward substitution."""
        solved = []
        for index in range(self.noise_size):
            column = self.tril[..., index:, index]
            solved.append(rest[..., :1] / column[..., :1])
            if index + 1 < self.noise_size:
                rest = rest[..., 1:] - column[..., 1:] * solved[-1]
        return tf.concat(solved, axis=-1)

    def _lower(self) -> tf.Tensor:
        return self.tril * np.tri(self.noise_size)

    def _log_scales(self) -> tf.Tensor:
        return tf.math.log(tf.abs(tf.reduce_sum(self.tril * np.eye(self.noise_size), axis=-1)))

    def _log_density(self, noise: tf.Tensor) -> tf.Tensor:
        return self.sum(special.normal_log_density(noise) - self._log_scales())


def _as_correlated(source: Source) -> Source:
    if not isinstance(source, Normal):
        return source
    loc, scale = source.broadcast()
    return CorrelatedNormal(loc, tf.linalg.diag(scale), free=source.free)


@dataclasses.dataclass(eq=False)
class Mixture(Source):
    """`G` independent mixtures of `K` components, each over the next `D / G` dimensions.

    One column of noise picks each mixture's component, by its quantile; the greedy action is that
    of the heaviest. With several mixtures, estimates can miss a component of under 1% weight.

    Attributes:
        logits: `[..., G, K]`, with the whole batch shape.
        components: A source of `D / G` numbers, whose batch shape is that of `logits`.
    """

    logits: tf.Tensor
    components: Source
    ranks: ClassVar = {"logits": 2, "components": 2}

    def __post_init__(self) -> None:
        self._groups, self._count = self.logits.shape[-2:]
        self.noise_size = self._groups * (1 + self.components.noise_size)
        self.is_reparameterized = self._count == 1
        # Smoothing that left out the choice would still jump between modes at every step.
        self.is_smooth = self.components.is_smooth

    def draw(self, noise: tf.Tensor | None) -> Sample:
        chosen = self._choose(noise)[..., None]
        if noise is not None:
            noise = self._by_group(noise[..., self._groups :])
        anchor, offset = (
            self._joined(tf.reduce_sum(tf.where(chosen, each, tf.zeros([], each.dtype)), axis=-2))
            for each in self.components.draw(noise)[:2]
        )
        return anchor, offset, self.score(anchor, offset)

    def score(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        terms = self.components.score(self._by_group(anchor), self._by_group(offset))
        terms += tf.nn.log_softmax(self.logits)
        largest = tf.stop_gradient(tf.maximum(tf.reduce_max(terms, axis=-1), terms.dtype.min))
        total = tf.reduce_sum(tf.exp(terms - largest[..., None]), axis=-1)
        return tf.reduce_sum(largest + tf.math.log(total), axis=-1)

    def _choose(self, noise: tf.Tensor | None) -> tf.Tensor:
        """Which component each mixture draws from, bool `[..., G, K]`."""
        if noise is None:
            index = tf.argmax(self.logits, axis=-1, output_type=tf.int32)[..., None]
        else:
            ends = tf.cumsum(tf.nn.softmax(self.logits), axis=-1)
            level = tf.exp(special.normal_log_cdf(noise[..., : self._groups, None]))
            passed = level * ends[..., -1:] > ends
            index = tf.reduce_sum(tf.cast(passed, tf.int32), axis=-1, keepdims=True)
        return tf.equal(index, np.arange(self._count, dtype=np.int32))

    def points(self, batch_rank: int, sign: float = 1.0, count: int = ESTIMATE_SAMPLES) -> Points:
        if self._groups > 1:  # Too many combinations to list: the score function gives gradients.
            noise = sign * self.fixed_noise(batch_rank, count)
            log_weights = tf.nn.log_softmax(self.logits)
            chosen = tf.where(self._choose(noise), log_weights, tf.zeros_like(log_weights))
            chosen = tf.reduce_sum(chosen, axis=[-2, -1])
            weights = tf.exp(chosen - tf.stop_gradient(chosen))
            return Points(*self.draw(noise), weights / tf.reduce_sum(weights, axis=0))
        noise = stratified_noise(_SAMPLES_PER_COMPONENT, self.components.noise_size, batch_rank + 2)
        anchor, offset, _ = self.components.draw(tf.constant(sign * noise, self.dtype))
        weights = tf.nn.softmax(self.logits)[..., None] / _SAMPLES_PER_COMPONENT
        zeros = tf.zeros_like(offset)
        anchor, offset, weights = (
            tf.concat(tf.unstack(each[..., 0, :, :], self._count, axis=-2), axis=0)
            for each in (anchor + zeros, offset, weights + zeros[..., :1])
        )
        return Points(anchor, offset, self.score(anchor, offset), weights[..., 0])

    def _by_group(self, flat: tf.Tensor) -> tf.Tensor:
        """`[..., G * n]` as `[..., G, 1, n]`."""
        *batch, size = rows.shape_of(flat)
        return tf.reshape(flat, [*batch, self._groups, 1, size // self._groups])

    def _joined(self, grouped: tf.Tensor) -> tf.Tensor:
        return tf.reshape(grouped, [*rows.shape_of(grouped)[:-2], self.free.size])
