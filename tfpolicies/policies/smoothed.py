"""Exploration that is correlated in time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies.distributions import Distribution
from tfpolicies.networks import timeline
from tfpolicies.networks.layer import register
from tfpolicies.networks.rows import Rows
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.specs import Nest, Path, Spec
from tfpolicies.step import Step


@register
class SmoothedPolicy(Policy):
    """Carries the base noise of Gaussian and flow heads from step to step.

    The noise follows `z <- a z + sqrt(1 - a^2) eps`, started from N(0, I). So each step's
    marginal, and the log-prob, are the wrapped policy's. Other heads draw independently.

    Args:
        policy: A policy with at least one Gaussian or flow head.
        coefficient: `a`, the noise's lag-1 autocorrelation, in [0, 1).
        **kwargs: For `keras.Layer`.
    """

    def __init__(self, policy: Policy, coefficient: float = 0.9, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_policy(policy, "policy")
        if not 0 <= coefficient < 1:
            raise ValueError(f"coefficient: expected a number in [0, 1), got {coefficient}.")
        if not policy._base_noise.any():
            raise ValueError(
                "policy: expected a Gaussian or flow head whose noise is not yet smoothed, "
                f"got a {type(policy).__name__} with none."
            )
        self.policy, self.coefficient = policy, float(coefficient)
        noise = Spec((int(policy._base_noise.sum()),))
        self._set_specs(
            policy.observation_spec,
            policy.action_spec,
            state={"policy": policy.state_spec, "noise": noise, "started": Spec((), bool)},
            info={**policy.info_spec, "smoothed_noise": noise},
            base_noise=np.zeros_like(policy._base_noise),
        )

    def _step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        smoothed, started = rows.state["noise"], rows.state["started"]
        if noise is not None:
            columns, a = self.policy._base_noise, self.coefficient
            fresh = noise if columns.all() else tf.gather(noise, np.flatnonzero(columns), axis=1)
            smoothed = tf.where(started[:, None], a * smoothed + (1 - a**2) ** 0.5 * fresh, fresh)
            started = tf.ones_like(started)
            spread = tf.gather(smoothed, np.maximum(np.cumsum(columns) - 1, 0), axis=1)
            noise = tf.where(columns, spread, noise)
        step = self.policy._step(rows._replace(state=rows.state["policy"]), noise)
        state = {"policy": step.state, "noise": smoothed, "started": started}
        return step._replace(state=state, info={**step.info, "smoothed_noise": smoothed})

    def _forward(self, rows: Rows) -> tuple[Distribution, Nest]:
        info = rows.info and {key: rows.info[key] for key in self.policy.info_spec}
        distribution, inner = self.policy._forward(
            rows._replace(state=rows.state["policy"], info=info)
        )

        def follow(noise: tf.Tensor, state: Nest) -> tuple[tf.Tensor, Nest]:
            # Without `info` nothing is drawn, so resets are all that happens to the noise.
            started = tf.reduce_any(tf.not_equal(noise, 0.0), axis=-1)
            return started, {"noise": noise, "started": started} if rows.info else state

        own = {key: rows.state[key] for key in ("noise", "started")}
        noise = rows.info["smoothed_noise"] if rows.info else tf.zeros([rows.size, 1])
        _, own = timeline.scan(follow, noise, own, rows.timeline)
        return distribution, {"policy": inner, **own}

    def _update_normalizers(self, leaves: Mapping[Path, np.ndarray]) -> None:
        self.policy._update_normalizers(leaves)
