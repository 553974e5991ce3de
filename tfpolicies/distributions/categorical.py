"""Masked categorical and Bernoulli distributions."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import choices, layout, rows
from tfpolicies._math import special
from tfpolicies._system import compat
from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    as_parameters,
    declare,
    require_same_spec,
    value_rank,
)
from tfpolicies.specs import Spec, TensorLike


def _per_category(distribution: Distribution) -> int:
    return len(distribution.spec.shape) + 1


class Categorical(Distribution, compat.MixtureSelector):
    """Independent choices, one for each element of the value, among legal categories.

    An illegal category is never drawn and scores `-inf`. A row that allows nothing is an
    error when run eagerly; in a graph it draws the first category with a NaN log-prob.

    Args:
        logits: `[..., *spec.shape, K]`. `-inf` marks a category as illegal.
        probs: In place of `logits`, non-negative weights; zero marks one as illegal.
        mask: Optional, broadcast with `logits`; nonzero where a category is legal.
        spec: Gives values their shape, dtype and range: category `k` is `spec.low + k`,
            and those beyond `spec.high` are illegal. Default: one int64 from 0 to `K - 1`.
        name: The distribution's name.
    """

    _parameter_properties = declare(logits=_per_category, mask=_per_category)

    def __init__(
        self,
        logits: Any = None,
        probs: Any = None,
        mask: Any = None,
        *,
        spec: Spec | None = None,
        name: str | None = None,
    ) -> None:
        if (logits is None) == (probs is None):
            raise ValueError("Categorical: expected either logits or probs.")
        (given,) = as_parameters(logits if probs is None else probs)
        if probs is None:
            logits = given
        elif isinstance(given, tf.Tensor):
            logits = _log(given)
        else:  # A variable stays live.
            logits = tfp.util.DeferredTensor(given, _log)
        if not logits.shape.rank:
            raise ValueError("Categorical: expected a last axis of categories, got a scalar.")
        spec = spec or Spec((), np.int64, 0, logits.shape[-1] - 1, "discrete")
        self._set_up(logits, mask, spec, name)

    def _set_up(
        self, logits: tf.Tensor, mask: TensorLike | None, spec: Spec, name: str | None
    ) -> None:
        self.logits = logits
        self.mask = None if mask is None else tf.cast(mask, tf.bool)
        parameters = {"logits": logits, "mask": self.mask, "spec": spec, "name": name}
        super().__init__(spec, parameters, False)
        self._exists = choices.exists(spec)
        for key, properties in self.parameter_properties().items():
            value, end = getattr(self, key), self._exists.shape
            end = end[: properties.instance_event_ndims(self)]
            if value is not None and end and tuple(value.shape[-len(end) :]) != end:
                raise ValueError(f"{key}: expected a shape ending in {end}, got {value.shape}.")
        self.noise_size = 2 * self._exists.size
        if tf.executing_eagerly() and not tf.reduce_all(tf.reduce_any(self.legal(), axis=-1)):
            raise ValueError("mask: a row allows no action; each needs at least one.")

    def legal(self) -> tf.Tensor:
        """Which categories can be drawn, bool `[..., *spec.shape, K]`."""
        legal = tf.not_equal(self._choice_logits(), -np.inf)
        legal = legal if self._exists.all() else legal & self._exists
        return legal if self.mask is None else legal & self.mask

    def probs_parameter(self) -> tf.Tensor:
        """Each category's probability, `[..., *spec.shape, K]`."""
        return tf.exp(self.logits_parameter())

    def logits_parameter(self) -> tf.Tensor:
        """Each category's log-probability, `[..., *spec.shape, K]`."""
        log_probs, legal = self._log_probs()
        return tf.where(legal, log_probs, tf.constant(-np.inf, log_probs.dtype))

    def draw(self, noise: tf.Tensor | None) -> Draw:
        log_probs, legal = self._log_probs()
        ranking = log_probs
        if noise is not None:
            pairs = tf.reshape(noise, [*rows.shape_of(noise)[:-1], self._exists.size, 2])
            gumbel = -tf.math.log(special.exponential(tf.cast(pairs, log_probs.dtype)))
            ranking += tf.reshape(gumbel, [*rows.shape_of(noise)[:-1], *self._exists.shape])
        if self.mask is not None:  # Even NaN logits must rank above every illegal choice.
            lowest = _masked(ranking) / 2
            ranking = tf.where(ranking > lowest, ranking, lowest)
        index = tf.argmax(tf.where(legal, ranking, _masked(ranking)), axis=-1)
        # Runtimes disagree on the argmax of NaN; the action must stay in range.
        index = tf.minimum(index, self._exists.sum(axis=-1) - 1)
        value = index + self.spec.low.astype(np.int64) if self.spec.low.any() else index
        value = tf.cast(value, layout.working_dtype(self.spec))
        return Draw(value, self._score_index(index, log_probs, legal))

    def score(self, value: tf.Tensor) -> tf.Tensor:
        return self._score_index(choices.indices(value, self.spec), *self._log_probs())

    def standard(self) -> Distribution:
        return self.copy(logits=tf.zeros_like(self.logits), mask=self.legal())

    def _choice_logits(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.logits)

    def _log_probs(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Log-probs that are zero where illegal and NaN in empty rows, and what is legal."""
        logits, legal = self._choice_logits(), self.legal()
        log_probs = tf.nn.log_softmax(tf.where(legal, logits, _masked(logits)))
        possible = tf.reduce_any(legal, axis=-1, keepdims=True)
        filler = tf.where(possible, tf.constant(0, logits.dtype), tf.constant(np.nan, logits.dtype))
        return tf.where(legal, log_probs, filler), legal

    def _score_index(self, index: tf.Tensor, log_probs: tf.Tensor, legal: tf.Tensor) -> tf.Tensor:
        chosen = tf.equal(index[..., None], np.arange(self._exists.shape[-1], dtype=np.int64))
        allowed = tf.reduce_any(chosen & legal, axis=-1)
        zero, impossible = (tf.constant(each, log_probs.dtype) for each in (0, -np.inf))
        picked = tf.reduce_sum(tf.where(chosen, log_probs, zero), axis=-1)
        return self._sum(picked + tf.where(allowed, zero, impossible), len(self.spec.shape))

    def _entropy(self) -> tf.Tensor:
        log_probs, _ = self._log_probs()
        return -self._sum(tf.exp(log_probs) * log_probs, self._exists.ndim)

    def _mean(self) -> tf.Tensor:
        return self._mean_index(self.probs_parameter()) + self.spec.low.astype(np.float64)

    def _variance(self) -> tf.Tensor:
        probs = self.probs_parameter()
        distances = self._mean_index(probs)[..., None] - np.arange(probs.shape[-1])
        return tf.reduce_sum(probs * tf.square(distances), axis=-1)

    def _mean_index(self, probs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(probs * np.arange(probs.shape[-1]), axis=-1)

    def _selector_logits(self) -> tf.Tensor:
        if self.spec.low.any():
            raise ValueError(f"A mixture's selector must count from 0, got {self.spec}.")
        return self.logits_parameter()

    @staticmethod
    def _sum(values: tf.Tensor, axes: int) -> tf.Tensor:
        return tf.reduce_sum(values, axis=list(range(-axes, 0))) if axes else values


class Bernoulli(Categorical):
    """Independent flags, scored by log-sigmoid with no clipping.

    Args:
        logits: The log-odds of 1, `[..., *spec.shape]`.
        mask: Optional `[..., *spec.shape, 2]`: whether 0 and whether 1 is legal.
        spec: Gives values their shape and dtype. Default: an int8 vector.
        name: The distribution's name.
    """

    _parameter_properties = declare(logits=value_rank, mask=_per_category)

    def __init__(
        self,
        logits: TensorLike,
        mask: TensorLike | None = None,
        *,
        spec: Spec | None = None,
        name: str | None = None,
    ) -> None:
        (logits,) = as_parameters(logits)
        spec = spec or Spec(tuple(logits.shape[-1:]), np.int8, kind="binary")
        if choices.exists(spec).shape[-1] != 2 and spec.size:
            raise ValueError(f"spec: expected two values for each element, got {spec}.")
        self._set_up(logits, mask, spec, name)

    def _choice_logits(self) -> tf.Tensor:
        return -special.softplus(tf.stack([self.logits, -self.logits], axis=-1))


class Greedy(Categorical):
    """All mass on one choice for each element. Its `mask` still says which others were legal."""

    @classmethod
    def of(cls, value: tf.Tensor, spec: Spec, legal: tf.Tensor | None) -> Greedy:
        """For values `[..., *spec.shape]`."""
        places = np.arange(choices.exists(spec).shape[-1], dtype=np.int64)
        is_chosen = tf.equal(choices.indices(value, spec)[..., None], places)
        return cls(tf.where(is_chosen, 0.0, -np.inf), mask=legal, spec=spec)

    def standard(self) -> Categorical:
        return Categorical(tf.zeros_like(self.logits), mask=self.mask, spec=self.spec)


@tfp.distributions.RegisterKL(Categorical, Categorical)
def _kl(p: Categorical, q: Categorical, name: str | None = None) -> tf.Tensor:
    require_same_spec(p.spec, q.spec)
    (log_p, in_p), (log_q, in_q) = p._log_probs(), q._log_probs()
    zero, infinite = (tf.constant(each, log_p.dtype) for each in (0, np.inf))
    terms = tf.exp(log_p) * tf.cast(in_p, log_p.dtype) * (log_p - log_q)
    return p._sum(terms + tf.where(in_p & ~in_q, infinite, zero), p._exists.ndim)


def _masked(like: tf.Tensor) -> tf.Tensor:
    """Below every logit, but finite, so that it can give no NaN, not even in a gradient."""
    return tf.constant(like.dtype.min, like.dtype)


def _log(probs: tf.Tensor) -> tf.Tensor:
    """The log, with a zero gradient where it is `-inf`."""
    if tf.executing_eagerly() and tf.reduce_any(probs < 0):
        raise ValueError(f"probs: expected non-negative numbers, got {np.min(probs)}.")
    zero = tf.equal(probs, 0)
    logs = tf.math.log(tf.where(zero, tf.ones_like(probs), probs))
    return tf.where(zero, tf.constant(-np.inf, logs.dtype), logs)
