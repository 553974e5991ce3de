"""Exploration whose log-prob is the chance that the action was really taken."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf
import tree

from tfpolicies import distributions
from tfpolicies._core.layers import register
from tfpolicies._core.rows import Rows
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.categorical import Greedy, PlackettLuce
from tfpolicies.distributions.explored import Explored, map_leaves, uniform_like
from tfpolicies.policies.policy import Policy, record_info, require_policy
from tfpolicies.policies.wrapper import PolicyWrapper
from tfpolicies.specs import Nest
from tfpolicies.step import Step


@register
class ExploringPolicy(PolicyWrapper):
    """Explores around a policy. A sampled step's `log_prob` is its true propensity.

    That is `log((1 - epsilon) * p(action) + epsilon * uniform(action))`, where `p` is the policy
    at this temperature and with this noise. The greedy action is the wrapped policy's.

    Args:
        policy: The policy. To explore in a wrapped or a latent one, put this inside it.
        epsilon: The chance of a whole action that is drawn uniformly from the legal ones.
        temperature: Multiplies scales and divides logits. 0 makes the discrete leaves greedy, and
            leaves the others as they are.
        noise_scale: For `Deterministic` heads: the deviation of Gaussian noise, in half widths of
            the bounds, or in the action's unit where there are none. The sum is clipped.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self,
        policy: Policy,
        epsilon: float = 0.0,
        temperature: float = 1.0,
        *,
        noise_scale: float = 0.0,
        **kwargs: Any,
    ) -> None:
        require_policy(policy, "policy")
        if not 0 <= epsilon <= 1:
            raise ValueError(f"epsilon: expected a number from 0 to 1, got {epsilon}.")
        for name, value in {"temperature": temperature, "noise_scale": noise_scale}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name}: expected a finite number from 0 up, got {value}.")
        if isinstance(policy, ExploringPolicy):
            raise TypeError("policy: it explores already. Wrap its own `policy` instead.")
        if type(policy).pure_step is not Policy.pure_step:
            raise TypeError(
                f"policy: exploring would bypass the step of a {type(policy).__name__}. Explore "
                "inside it, as in SmoothedPolicy(ExploringPolicy(policy)), or in its decoder."
            )
        super().__init__(policy, **kwargs)
        self.epsilon, self.temperature = float(epsilon), float(temperature)
        self.noise_scale = float(noise_scale)
        self._require_fit(policy.traits().example.leaves())
        example, _ = self.pure_distribution(policy.traits().example_rows)
        self.set_specs(
            policy.observation_spec, policy.action_spec, policy.state_spec,
            info_space=record_info(example.record_spec), base_noise=example.base_noise,
        )  # fmt: skip

    def pure_step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        return Policy.pure_step(self, rows, noise)

    def pure_distribution(self, rows: Rows) -> tuple[Distribution, Nest]:
        inner = rows._replace(info=None, temperature=self._temperature(rows))
        distribution, state = self.policy.pure_distribution(inner)
        distribution = map_leaves(self._changed, distribution)
        if self.epsilon:
            uniform = map_leaves(uniform_like, distribution)
            distribution = Explored(distribution, uniform, self.epsilon)
        if rows.info:
            distribution = distribution.with_record(rows.info["unsquashed"])
        return distribution, state

    def check_likelihood_ratios(self) -> None:
        if self.trainable_variables and (self.epsilon == 1 or not self.temperature):
            raise ValueError(
                "at temperature 0 or epsilon 1, its log-probs pass no gradient; train its `policy`."
            )
        if not self.noise_scale:  # That gives a Deterministic head the density that it lacks.
            super().check_likelihood_ratios()

    def _temperature(self, rows: Rows) -> Nest:
        if self.temperature in (0, 1):
            return rows.temperature
        given = tf.ones([rows.size]) if rows.temperature is None else rows.temperature
        return tree.map_structure(lambda each: each * self.temperature, given)

    def _changed(self, leaf: Distribution) -> Distribution:
        """A leaf as it is before epsilon: greedy, or with noise, or as it was."""
        spec = leaf.spec
        if _is_point(leaf) and spec.is_continuous and self.noise_scale:
            half_width = bounds_of(spec).half_width
            return distributions.ClippedNormal(leaf.loc, self.noise_scale * half_width, spec=spec)
        if _is_point(leaf) and not spec.is_continuous:
            return Greedy.of(leaf.draw(None).value, spec, None)
        if isinstance(leaf, distributions.Categorical) and not self.temperature:
            return Greedy.of(leaf.draw(None).value, spec, uniform_like(leaf).mask)
        if isinstance(leaf, PlackettLuce) and not self.temperature:
            return leaf.greedy()
        return leaf

    def _require_fit(self, leaves: list[Distribution]) -> None:
        leaves = [leaf for leaf in leaves if leaf.spec.size]
        discrete = [leaf for leaf in leaves if not leaf.spec.is_continuous]
        points = [leaf for leaf in leaves if leaf.spec.is_continuous and not leaf.noise_size]
        can_be_greedy = (distributions.Categorical, distributions.Deterministic, PlackettLuce)
        if not self.temperature and not (
            discrete and all(isinstance(x, can_be_greedy) for x in discrete)
        ):
            raise ValueError(
                "temperature: 0 is for categorical actions. A greedy float has no propensity, so "
                "use a small temperature."
            )
        if self.noise_scale and not (points and all(map(_is_point, points))):
            raise ValueError(
                "noise_scale: it is for Deterministic heads without bounds_key. Other heads have "
                "noise of their own, which the temperature scales."
            )
        if self.epsilon and points and not self.noise_scale:
            can_add_noise = all(map(_is_point, points))
            raise ValueError(
                "epsilon: a Deterministic head's own action has no density to log. "
                + ("Give it a noise_scale too." if can_add_noise else "Use a stochastic head.")
            )


def _is_point(leaf: Distribution) -> bool:
    return isinstance(leaf, distributions.Deterministic)
