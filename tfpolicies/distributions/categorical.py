"""Distributions over masked choices: independent ones, flags, and different ones in order."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import choices, layout, rows
from tfpolicies._math import special
from tfpolicies._math.quadrature import stratified_noise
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

# The score of an item that is illegal or taken: far below all others, with room for differences.
_GONE = np.finfo(np.float32).min / 4
_CERTAIN = 1000.0  # An item that scores this much less than another has no chance, even in float64.
# A ranking's entropy and KL take as many fixed draws as hold this many items, within these limits.
_ITEMS_DRAWN, _FEWEST_DRAWS, _MOST_DRAWS = 2048, 8, 64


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


class PlackettLuce(Distribution):
    """`k` different items in order, each drawn by the softmax of the logits that are left.

    A draw is the top `k` of the logits plus Gumbel noise (Yellott, 1977). A value that repeats an
    item or holds an illegal one scores `-inf`, and a row with fewer than `k` legal items NaN.
    Entropy and KL are exact for each place given those before it, which come from fixed draws.

    Args:
        logits: float32 `[..., n]`.
        mask: Optional bool `[..., n]`, true where an item is legal.
        spec: That of `MultiDiscrete([n] * k)`.
    """

    _parameter_properties = declare(logits=1, mask=1)

    def __init__(self, logits: tf.Tensor, mask: tf.Tensor | None = None, *, spec: Spec) -> None:
        self.logits, self.mask, self._count = logits, mask, item_count(spec)
        super().__init__(spec, {"logits": logits, "mask": mask, "spec": spec}, False)
        self.noise_size = 2 * self._count

    def draw(self, noise: tf.Tensor | None) -> Draw:
        gumbel = 0.0
        if noise is not None:
            pairs = tf.reshape(noise, [*rows.shape_of(noise)[:-1], self._count, 2])
            gumbel = -tf.math.log(special.exponential(pairs))
        index = self._top(gumbel)
        value = tf.cast(index, tf.int64) + self.spec.low.astype(np.int64)
        log_prob = self._unless_short(tf.reduce_sum(self._each_place(index)[0], axis=-1))
        return Draw(tf.cast(value, layout.working_dtype(self.spec)), log_prob)

    def score(self, value: tf.Tensor) -> tf.Tensor:
        given = choices.indices(value, self.spec)
        index = tf.minimum(tf.maximum(given, 0), self._count - 1)
        log_probs = self._each_place(tf.cast(index, tf.int32))[0]
        same = tf.equal(index[..., None], index[..., None, :])
        is_repeat = tf.reduce_any(same & ~np.eye(self.spec.size, dtype=bool), axis=-1)
        possible = tf.equal(given, index) & ~is_repeat & ~(log_probs < _GONE / 2)
        return self._unless_short(tf.reduce_sum(tf.where(possible, log_probs, -np.inf), axis=-1))

    def standard(self) -> Distribution:
        return self.copy(logits=tf.zeros_like(self.logits))

    def greedy(self) -> PlackettLuce:
        """All mass on the top `k`. Its `mask` still says which other items were legal."""
        is_chosen = tf.equal(self._top(0.0)[..., None], np.arange(self._count, dtype=np.int32))
        levels = _CERTAIN * np.arange(self.spec.size, 0, -1, dtype=np.float32)[:, None]
        return self.copy(logits=tf.reduce_sum(tf.where(is_chosen, levels, 0.0), axis=-2))

    def _legal_logits(self) -> tf.Tensor:
        return self.logits if self.mask is None else tf.where(self.mask, self.logits, _GONE)

    def _top(self, gumbel: TensorLike) -> tf.Tensor:
        """int32 `[..., k]`. Even NaN logits must rank above every illegal item."""
        keys = self.logits + gumbel
        keys = tf.where(keys > _GONE / 2, keys, _GONE / 2)
        keys = keys if self.mask is None else tf.where(self.mask, keys, _GONE)
        return tf.math.top_k(keys, self.spec.size).indices

    def _each_place(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The places' distributions, given the items `[..., k]`, in work of order `n + k * k`.

        Returns:
            The log-probs `[..., k]` of those items; at each place, the log-probs `[..., k, k + 1]`
            of all `k` and of the others taken as one; and the others' logits `[..., n]`.
        """
        logits, size = self._legal_logits(), self.spec.size
        logits += tf.zeros_like(index[..., :1], tf.float32)  # Both get the whole batch shape.
        starts = tf.reshape(tf.range(0, tf.size(logits), self._count), tf.shape(logits[..., :1]))
        places, flat = (starts + index)[..., None], tf.reshape(logits, [-1])
        taken = tf.scatter_nd(places, tf.ones_like(places[..., 0], tf.float32), tf.shape(flat))
        others = tf.where(tf.reshape(taken, tf.shape(logits)) > 0, _GONE, logits)
        lumped = [tf.gather_nd(flat, places), tf.reduce_logsumexp(others, -1, keepdims=True)]
        is_left = ~np.tri(size, size + 1, -1, dtype=bool)
        table = tf.nn.log_softmax(tf.where(is_left, tf.concat(lumped, -1)[..., None, :], _GONE))
        own = tf.reduce_sum(tf.where(np.eye(size, size + 1, dtype=bool), table, 0.0), axis=-1)
        return own, table, others

    def _unless_short(self, score: tf.Tensor) -> tf.Tensor:
        if self.mask is None:
            return score
        legal = tf.reduce_sum(tf.cast(self.mask, tf.float32), axis=-1)
        return tf.where(legal >= self.spec.size, score, np.nan)

    def _entropy(self) -> tf.Tensor:
        return -self._mean_log_ratio(None)

    def _mean_log_ratio(self, other: PlackettLuce | None) -> tf.Tensor:
        """The mean of the log-prob less that of `other`, if there is one."""
        draws = min(max(_ITEMS_DRAWN // self._count, _FEWEST_DRAWS), _MOST_DRAWS)
        rank = max(each.batch_shape.rank for each in (self, other) if each is not None)
        levels = (stratified_noise(draws, self._count, rank).argsort(0) + 0.5) / draws
        index = self._top(-np.log(-np.log(levels)).astype(np.float32))
        own, table, others = self._each_place(index)
        their_table = their_others = 0.0
        if other is not None:
            _, their_table, logits = other._each_place(index)
            their_others = tf.nn.log_softmax(logits)

        def mean(ours: tf.Tensor, theirs: TensorLike) -> tf.Tensor:
            return tf.reduce_sum(tf.exp(ours) * tf.where(ours < _GONE / 2, 0.0, ours - theirs), -1)

        within_others = mean(tf.nn.log_softmax(others), their_others)[..., None]
        each_place = mean(table, their_table) + tf.exp(table[..., -1]) * within_others
        # A draw passes no gradient, so these equal weights carry the score function's.
        earlier = tf.cumsum(own, axis=-1, exclusive=True)
        weights = tf.nn.softmax(earlier - tf.stop_gradient(earlier), axis=0)
        return self._unless_short(tf.reduce_sum(weights * each_place, axis=[0, -1]))


def is_ranking(leaf: Distribution) -> bool:
    """Whether it is a `PlackettLuce`, or a wrapper around one."""
    return is_ranking(leaf.base) if hasattr(leaf, "base") else isinstance(leaf, PlackettLuce)


def item_count(spec: Spec) -> int:
    """`n`, for a ranking's `MultiDiscrete([n] * k)`."""
    is_vector = len(spec.shape) == 1 and spec.size and not spec.is_continuous
    if (
        not is_vector
        or np.ptp(spec.low)
        or np.ptp(spec.high)
        or choices.counts(spec)[0] < spec.size
    ):
        raise ValueError(f"expected MultiDiscrete([n] * k) for k of n items, got {spec}.")
    return int(choices.counts(spec)[0])


@tfp.distributions.RegisterKL(PlackettLuce, PlackettLuce)
def _ranking_kl(p: PlackettLuce, q: PlackettLuce, name: str | None = None) -> tf.Tensor:
    require_same_spec(p.spec, q.spec)
    only_in_p = (p._legal_logits() > _GONE) & (q._legal_logits() <= _GONE)
    return tf.where(tf.reduce_any(only_in_p, axis=-1), np.inf, p._mean_log_ratio(q))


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
