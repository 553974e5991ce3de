"""Distributions that PPO can store, as tensors for each step, and rebuild for its ratio.

A flow is more than such tensors: it also has coupling weights, which training changes and
which are too big to store with every step. So a flow draws its action early and stores that
action's log-prob. That is all that the ratio needs, and it gives an unbiased estimate of KL.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpolicies._core import rows
from tfpolicies._core.calls import no_autograph
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.distribution import map_rows, set_untracked
from tfpolicies.interop.tf_agents.distribution import AgentSeed, LeafDistribution
from tfpolicies.specs import TensorLike

# Rounding in another batch size stays well below this change in a log-prob.
_UNCHANGED = 1e-3
_LARGEST_LOG_RATIO = 30.0


class Family:
    """All of one action leaf's distribution that does not vary from step to step.

    Args:
        example: Returns the leaf's distribution for any one row, under the current weights.
        dtype: The dtype of the leaf's spec in TF-Agents.
    """

    def __init__(self, example: Callable[[], Distribution], dtype: tf.DType) -> None:
        self._example, self.template, self.dtype = example, example(), dtype
        ranks: list[int | None] = []

        def note(rank: int | None, leaf: tf.Tensor) -> tf.Tensor:
            ranks.append(rank)
            return leaf

        self.template.map_parameters(note)
        self.has_weights = None in ranks

    def take_apart(self, distribution: Distribution) -> dict[str, tf.Tensor]:
        """The parameters that belong to rows, each with the whole batch shape."""
        stored: dict[str, tf.Tensor] = {}
        map_rows(lambda leaf: stored.setdefault(f"parameter_{len(stored)}", leaf), distribution)
        return stored

    def build(self, stored: dict[str, tf.Tensor]) -> Distribution:
        """Reverses `take_apart`, with today's weights where there are any."""
        rest = (stored[f"parameter_{index}"] for index in range(len(stored)))
        template = self._example() if self.has_weights else self.template
        return template.map_parameters(lambda rank, leaf: leaf if rank is None else next(rest))


class StorableDistribution(LeafDistribution):
    """Made from `live` by a network, or from its own `parameters` by PPO."""

    _stored: dict[str, tf.Tensor]

    def __init__(self, family: Family, live: Distribution | None = None, **stored: Any) -> None:
        super().__init__(family.build(stored) if live is None else live, family.dtype)
        self._family = family
        set_untracked(self, _stored=stored)
        self._weights_may_differ = live is None and family.has_weights
        self._promised: tf.Tensor | None = None

    @property
    @no_autograph
    def parameters(self) -> dict[str, Any]:
        # Made on demand, so that the agents that store nothing pay nothing.
        if not self._stored:
            self._stored.update(self._family.take_apart(self.inner))
            if self._family.has_weights:
                self._promised = action = self.sample()
                # Scored as training will score it, so that the ratio is 1 on a bound too.
                self._stored.update(action=action, log_prob=self.inner.log_prob(action))
        return {"family": self._family, **self._stored}

    @no_autograph
    def sample(
        self, sample_shape: TensorLike = (), seed: AgentSeed = None, name: str | None = None
    ) -> tf.Tensor:
        plain = seed is None and isinstance(sample_shape, tuple) and not sample_shape
        if plain and self._promised is not None:
            action, self._promised = self._promised, None
            return action
        return super().sample(sample_shape, seed)

    @no_autograph
    def log_prob(self, value: TensorLike, name: str | None = None) -> tf.Tensor:
        if not self._weights_may_differ:
            return super().log_prob(value)
        action, log_prob = self._stored["action"], self._stored["log_prob"]
        same = tf.equal(tf.cast(value, self.dtype), action)
        same = tf.reduce_all(same, axis=list(range(-self.event_shape.rank, 0)))
        drift = tf.abs(self.inner.log_prob(action) - log_prob)
        rows.require(
            same | tf.reduce_all(drift <= _UNCHANGED * (1.0 + tf.abs(log_prob))),
            "The old log-prob of a flow's action is lost: the action was drawn with a seed or "
            "altered, and the weights have changed since. Collect with agent.collect_policy "
            "and no seed argument; tf.random.set_seed makes that repeatable.",
        )
        return tf.where(same, log_prob, self.inner.log_prob(value))

    @no_autograph
    def kl_divergence(self, other: LeafDistribution, name: str | None = None) -> tf.Tensor:
        if not self._weights_may_differ:
            return super().kl_divergence(other)
        # r - 1 - log r at the stored draw: never negative, and its mean is the KL.
        log_ratio = other.log_prob(self._stored["action"]) - self._stored["log_prob"]
        return tf.math.expm1(tf.minimum(log_ratio, _LARGEST_LOG_RATIO)) - log_ratio
