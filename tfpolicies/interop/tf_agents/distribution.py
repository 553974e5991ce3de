"""One action leaf's distribution, in the form that TF-Agents samples and scores."""

from __future__ import annotations

from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core.calls import no_autograph
from tfpolicies.distributions import Categorical, Distribution
from tfpolicies.specs import Seed, TensorLike

AgentSeed: TypeAlias = "Seed | tfp.util.SeedStream"


def as_seed(seed: AgentSeed) -> Seed:
    """One of our seeds for one of TF-Agents'.

    Its policies hand on 512-bit hashes, and its users expect `tf.random.set_seed` to govern
    whatever has no seed.
    """
    if isinstance(seed, tfp.util.SeedStream):
        seed = seed()
    if seed is None:
        return tf.random.uniform([2], 0, tf.int64.max, tf.int64)
    if isinstance(seed, int):
        return tf.constant((seed + 2**63) % 2**64 - 2**63, tf.int64)
    return seed


class LeafDistribution(tfp.distributions.Distribution):
    """One of our distributions, with TF-Agents' seeds and the dtype of its action spec.

    TF-Agents calls `sample` and then `log_prob`, where we would do both in one pass. So the
    latest sample's exact log-prob is kept, and given back for that very tensor. Any other
    value is scored from scratch, which is finite on the bounds.
    """

    def __init__(self, inner: Distribution, dtype: tf.DType) -> None:
        super().__init__(
            dtype=dtype,
            reparameterization_type=inner.reparameterization_type,
            validate_args=False,
            allow_nan_stats=True,
            parameters={"inner": inner, "dtype": dtype},
            name=inner.name,
        )
        self.inner = inner
        self._latest: tuple[tf.Tensor | None, tf.Tensor | None] = (None, None)

    # BoltzmannPolicy divides `logits` by its temperature, and passes them to `copy`.
    @property
    def logits(self) -> tf.Tensor:
        """A discrete leaf's logits, before the mask."""
        return self._categorical().logits

    def logits_parameter(self) -> tf.Tensor:
        """Each choice's log-prob, for BehavioralCloningAgent."""
        return self._categorical().logits_parameter()

    def _categorical(self) -> Categorical:
        if not isinstance(self.inner, Categorical):
            raise AttributeError(f"Only a discrete action has logits; this is a {self.inner.name}.")
        return self.inner

    @no_autograph
    def copy(self, **parameters: Any) -> LeafDistribution:
        """With other `logits`, the copy keeps the mask."""
        if parameters.keys() == {"logits"}:
            return LeafDistribution(self.inner.copy(**parameters), self.dtype)
        return super().copy(**parameters)

    @no_autograph
    def sample(
        self, sample_shape: TensorLike = (), seed: AgentSeed = None, name: str | None = None
    ) -> tf.Tensor:
        value, log_prob = self.inner.sample_and_log_prob(sample_shape, as_seed(seed))
        self._latest = tf.cast(value, self.dtype), log_prob
        return self._latest[0]

    @no_autograph
    def log_prob(self, value: TensorLike, name: str | None = None) -> tf.Tensor:
        return self._latest[1] if value is self._latest[0] else self.inner.log_prob(value)

    def prob(self, value: TensorLike, name: str | None = None) -> tf.Tensor:
        return tf.exp(self.log_prob(value))

    @no_autograph
    def kl_divergence(self, other: LeafDistribution, name: str | None = None) -> tf.Tensor:
        return self.inner.kl_divergence(getattr(other, "inner", other))

    @no_autograph
    def entropy(self, name: str | None = None) -> tf.Tensor:
        return self.inner.entropy()

    @no_autograph
    def mode(self, name: str | None = None) -> tf.Tensor:
        return tf.cast(self.inner.mode(), self.dtype)

    # PPO's debug summaries ask every continuous distribution for these two.
    def _mean(self) -> tf.Tensor:
        return self.inner.mean()

    def _stddev(self) -> tf.Tensor:
        return self.inner.stddev()

    def _batch_shape(self) -> tf.TensorShape:
        return self.inner.batch_shape

    def _batch_shape_tensor(self) -> tf.Tensor:
        return self.inner.batch_shape_tensor()

    def _event_shape(self) -> tf.TensorShape:
        return self.inner.event_shape

    def _event_shape_tensor(self) -> tf.Tensor:
        return self.inner.event_shape_tensor()


@tfp.distributions.RegisterKL(LeafDistribution, LeafDistribution)
def _kl(p: LeafDistribution, q: LeafDistribution, name: str | None = None) -> tf.Tensor:
    return p.kl_divergence(q)
