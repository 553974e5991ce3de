"""A distribution that now and then gives way to a uniform one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies._math.quadrature import stratified_noise
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.distributions.beta import Beta
from tfpolicies.distributions.categorical import Categorical, Greedy, PlackettLuce
from tfpolicies.distributions.clipped_normal import ClippedNormal
from tfpolicies.distributions.dependent import Conditional
from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    ParameterFunction,
    batch_sizes,
    declare,
    flatten_event,
)
from tfpolicies.distributions.joint import Joint
from tfpolicies.distributions.wrappers import Clamped, WithinBounds, Wrapper
from tfpolicies.specs import Nest, Spec

_SAMPLES = 256


class Explored(Wrapper):
    """`(1 - epsilon) * base + epsilon * uniform`, with one toss for the whole value.

    The greedy action is the base's. Entropy and KL are exact for one choice, and else estimated.

    Args:
        base: Any distribution.
        uniform: `map_leaves(uniform_like, base)`.
        epsilon: Above 0, and at most 1.
    """

    _parameter_properties = declare(base=0, uniform=0)

    def __init__(self, base: Distribution, uniform: Distribution, epsilon: float) -> None:
        self.uniform, self.epsilon = uniform, epsilon
        super().__init__(base, dict(uniform=uniform, epsilon=epsilon), reparameterized=False)
        self.noise_size = base.noise_size + uniform.noise_size + 1

    def draw(self, noise: tf.Tensor | None) -> Draw:
        size = self.base.noise_size
        value, _, record = self.base.draw(None if noise is None else noise[..., :size])
        if noise is not None:
            level = statistics.NormalDist().inv_cdf(self.epsilon) if self.epsilon < 1 else math.inf
            explores = noise[..., -1] < level

            def choose(spec: Spec, random: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
                return tf.where(explores[(..., *[None] * len(spec.shape))], random, own)

            value = self._layout.map(choose, self.uniform.draw(noise[..., size:-1]).value, value)
        # Either part could have given the value. A record counts only for the value that it fits.
        return Draw(value, self.with_record(record).score(value), record)

    def score(self, value: Nest) -> tf.Tensor:
        own = self.base.score(value)
        random = tf.cast(self.uniform.score(value), own.dtype) + math.log(self.epsilon)
        if self.epsilon == 1:
            return random
        own += math.log1p(-self.epsilon)
        # A clipped value's score is a mass, beside which a density counts for nothing.
        leaves = self.base.given(value).leaves()
        for leaf, part in zip(leaves, self._layout.flatten(value), strict=True):
            if isinstance(leaf, ClippedNormal):
                flat, bounds = tf.cast(flatten_event(part, leaf.spec), own.dtype), leaf.bounds
                on_bound = ((flat <= bounds.low) | (flat >= bounds.high)) & bounds.free
                random = tf.where(tf.reduce_any(on_bound, axis=-1), -np.inf, random)
        larger = tf.stop_gradient(tf.maximum(tf.maximum(own, random), own.dtype.min))
        return larger + tf.math.log(tf.exp(own - larger) + tf.exp(random - larger))

    def given(self, value: Nest) -> Distribution:
        return self.copy(base=self.base.given(value), uniform=self.uniform.given(value))

    def standard(self) -> Distribution | None:
        base = self.base.standard()
        return None if base is None else self.copy(base=base)

    def leaves(self) -> list[Distribution]:
        """Each array's own distribution; that of a discrete one has each element's own."""
        greedy = self.base.draw(None).value
        pairs = zip(self.base.leaves(), self.uniform.given(greedy).leaves(), strict=True)
        return [self._marginal(base, uniform) for base, uniform in pairs]

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        mapped = super().map_parameters(function, *others)
        if different := {each.epsilon for each in others} - {self.epsilon}:
            raise ValueError(f"epsilon: expected {self.epsilon} in all, got {min(different)}.")
        return mapped

    @property
    def is_its_leaf(self) -> bool:
        """Whether the value is one draw, so that its leaf is the whole distribution."""
        specs = self._layout.specs
        return len(specs) == 1 and (specs[0].is_continuous or specs[0].size == 1)

    @property
    def _is_one_choice(self) -> bool:
        return self.is_its_leaf and not self._layout.specs[0].is_continuous

    def _marginal(self, base: Distribution, uniform: Distribution) -> Distribution:
        if not base.spec.size:
            return base
        if not isinstance(base, Categorical) or not isinstance(uniform, Categorical):
            return Explored(base, uniform, self.epsilon)
        own, random = base.probs_parameter(), uniform.probs_parameter()
        probs = (1 - self.epsilon) * own + self.epsilon * random
        return Categorical(probs=probs, mask=uniform.legal(), spec=base.spec)

    def _entropy(self) -> tf.Tensor:
        if self._is_one_choice:
            return self.leaves()[0].entropy()
        weights, _, log_probs = self._weighted_draws()
        return -tf.reduce_sum(weights * log_probs, axis=0)

    def _weighted_draws(self) -> tuple[tf.Tensor, Draw, tf.Tensor]:
        """Weights that sum to 1, fixed draws `[S, ...]`, and their log-probs.

        The toss passes no gradient, so the weights carry the score function's.
        """
        noise = stratified_noise(_SAMPLES, self.noise_size, self.batch_shape.rank)
        shape = [_SAMPLES, *batch_sizes(self), self.noise_size]
        draw = self.draw(tf.broadcast_to(tf.constant(noise, tf.float32), shape))
        draw = tree.map_structure(tf.stop_gradient, draw)
        log_probs = self.with_record(draw.record).score(draw.value)
        return tf.nn.softmax(log_probs - tf.stop_gradient(log_probs), axis=0), draw, log_probs


@tfp.distributions.RegisterKL(Explored, Explored)
def _kl(p: Explored, q: Explored, name: str | None = None) -> tf.Tensor:
    if p._is_one_choice:
        return p.leaves()[0].kl_divergence(q.leaves()[0])
    weights, draw, log_probs = p._weighted_draws()
    log_ratios = q.with_record(draw.record).score(draw.value) - log_probs
    # No term of this is negative, and at p = q its Hessian is the Fisher matrix.
    return tf.reduce_sum(weights * (tf.math.expm1(log_ratios) - log_ratios), axis=0)


def map_leaves(
    function: Callable[[Distribution], Distribution], distribution: Distribution
) -> Distribution:
    """Replaces each array's distribution that has any numbers, also those that wait for parents."""
    if isinstance(distribution, Joint):
        return distribution.copy(
            parts=tree.map_structure(lambda part: map_leaves(function, part), distribution.parts)
        )
    if isinstance(distribution, Conditional):
        return distribution.then(function)
    return function(distribution) if distribution.spec.size else distribution


def uniform_like(leaf: Distribution) -> Distribution:
    """The uniform distribution over what is legal for one array."""
    if isinstance(leaf, Categorical):
        legal = leaf.mask if isinstance(leaf, Greedy) else leaf.legal()
        return Categorical(tf.zeros_like(leaf.logits_parameter()), mask=legal, spec=leaf.spec)
    if isinstance(leaf, PlackettLuce):
        return leaf.standard()
    if isinstance(leaf, WithinBounds):
        return leaf.copy(base=uniform_like(leaf.base), unit=None)
    if isinstance(leaf, Clamped) or not leaf.spec.is_continuous:
        raise ValueError(f"epsilon: a {leaf.name} does not say which actions are legal.")
    bounds = bounds_of(leaf.spec)
    if not np.isfinite([bounds.low, bounds.high]).all():
        raise ValueError(f"epsilon: there is no uniform distribution over {leaf.spec}.")
    ones = tf.ones([*batch_sizes(leaf), leaf.spec.size])
    return Beta(ones, np.float32(1), spec=leaf.spec)
