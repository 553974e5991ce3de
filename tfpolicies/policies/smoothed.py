"""Exploration that is correlated in time."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfpolicies._core.layers import register
from tfpolicies._core.rows import Rows
from tfpolicies.distributions import Distribution
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.policies.wrapper import PolicyWrapper
from tfpolicies.specs import Nest, Spec
from tfpolicies.step import Step


@register
class SmoothedPolicy(PolicyWrapper):
    """Carries the base noise of Gaussian and flow heads from step to step.

    The noise follows `z <- a z + sqrt(1 - a^2) eps`, started from N(0, I). So each step's
    marginal, and the log-prob, are the wrapped policy's. Other heads draw independently.

    Args:
        policy: A policy with at least one Gaussian or flow head.
        coefficient: `a`, the noise's lag-1 autocorrelation, in [0, 1).
        **kwargs: For `keras.Layer`.
    """

    def __init__(self, policy: Policy, coefficient: float = 0.9, **kwargs: Any) -> None:
        require_policy(policy, "policy")
        if not 0 <= coefficient < 1:
            raise ValueError(f"coefficient: expected a number in [0, 1), got {coefficient}.")
        if not policy.base_noise.any():
            raise ValueError(
                "policy: expected a Gaussian or flow head whose noise is not yet smoothed, "
                f"got a {type(policy).__name__} with none."
            )
        noise = Spec((int(policy.base_noise.sum()),))
        state = {"noise": noise, "started": Spec((), bool)}
        super().__init__(policy, state_space=state, info_space={"smoothed_noise": noise}, **kwargs)
        self.coefficient = float(coefficient)

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return np.zeros(self.noise_size, bool)  # It is smoothed already.

    @property
    def has_memory(self) -> bool:
        return self.policy.has_memory  # The carried noise leaves each step's marginal alone.

    def pure_step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        smoothed, started = rows.state["noise"], rows.state["started"]
        if noise is not None:
            columns, a = self.policy.base_noise, self.coefficient
            fresh = noise if columns.all() else tf.gather(noise, np.flatnonzero(columns), axis=1)
            smoothed = tf.where(started[:, None], a * smoothed + (1 - a**2) ** 0.5 * fresh, fresh)
            started = tf.ones_like(started)
            spread = tf.gather(smoothed, np.maximum(np.cumsum(columns) - 1, 0), axis=1)
            noise = tf.where(columns, spread, noise)
        step = super().pure_step(rows, noise)
        state = {**step.state, "noise": smoothed, "started": started}
        return step._replace(state=state, info={**step.info, "smoothed_noise": smoothed})

    def pure_distribution(self, rows: Rows) -> tuple[Distribution, Nest]:
        distribution, state = super().pure_distribution(rows)

        def follow(noise: tf.Tensor, own: Nest) -> tuple[tf.Tensor, Nest]:
            # Without `info` nothing is drawn, so resets are all that happens to the noise.
            started = tf.reduce_any(tf.not_equal(noise, 0.0), axis=-1)
            return started, {"noise": noise, "started": started} if rows.info else own

        noise = rows.info["smoothed_noise"] if rows.info else tf.zeros([rows.size, 1])
        _, own = rows.scan(follow, noise, {key: state[key] for key in ("noise", "started")})
        return distribution, {**state, **own}
