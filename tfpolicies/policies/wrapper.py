"""The base of policies that change what another policy does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies._core.layers import register
from tfpolicies._core.rows import Rows
from tfpolicies._system import checks
from tfpolicies.distributions import Distribution
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.specs import Nest, Path, Space
from tfpolicies.step import Step


@register
class PolicyWrapper(Policy):
    """A policy around another one, whose spaces, weights, masks and noise it shares.

    By itself it changes nothing. A subclass overrides `pure_step` to change the step, and
    `pure_distribution` so that scores stay in line with it. Both call `super()` to run the
    wrapped policy, which sees only its own state and info.

    Args:
        policy: The policy to wrap.
        state_space: Specs, by name, of the wrapper's own state. With any, the state is
            `{"policy": the wrapped policy's, **own}`, and `super()` leaves the own part as it was.
        info_space: Specs, by name, of the entries that the wrapper adds to `Step.info`.
        extra_noise: How many columns of noise the wrapper takes for itself. They come last, and
            `super()` leaves them out.
        **kwargs: For `keras.Layer`.

    Attributes:
        policy: The wrapped policy.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        state_space: Mapping[str, Space] | None = None,
        info_space: Mapping[str, Space] | None = None,
        extra_noise: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_policy(policy, "policy")
        if type(self).forward is not Policy.forward:
            raise TypeError(
                f"{type(self).__name__}: a wrapper's forward is never called; override pure_step "
                "and pure_distribution."
            )
        state, info = dict(state_space or {}), dict(info_space or {})
        if taken := (state.keys() & {"policy"}) | (info.keys() & policy.info_spec.keys()):
            raise ValueError(
                f"{type(self).__name__}: the wrapped policy already uses the name {min(taken)!r} "
                "in its state or info; choose another."
            )
        self.policy, self._has_own_state = policy, bool(state)
        self.set_specs(
            policy.observation_spec,
            policy.action_spec,
            {"policy": policy.state_spec, **state} if state else policy.state_spec,
            info_space={**policy.info_spec, **info},
            base_noise=np.pad(
                policy.base_noise, (0, checks.integer(extra_noise, "extra_noise", 0))
            ),
        )

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        return self.policy.mask_paths

    @property
    def bounds_paths(self) -> dict[Path, Path]:
        return self.policy.bounds_paths

    @property
    def parent_paths(self) -> dict[Path, tuple[Path, ...]]:
        return self.policy.parent_paths

    @property
    def has_memory(self) -> bool:
        return self._has_own_state or self.policy.has_memory

    @property
    def needs_info(self) -> bool:
        return self.policy.needs_info

    def pure_step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        if noise is not None and (size := self.policy.noise_size) < self.noise_size:
            noise = noise[:, :size] if size else None
        step = self.policy.pure_step(self._inner_rows(rows), noise)
        return step._replace(state=self._outer_state(rows, step.state))

    def pure_distribution(self, rows: Rows) -> tuple[Distribution, Nest]:
        distribution, state = self.policy.pure_distribution(self._inner_rows(rows))
        return distribution, self._outer_state(rows, state)

    def check_likelihood_ratios(self) -> None:
        super().check_likelihood_ratios()
        rows = self.traits().example_rows
        for noise in np.random.default_rng(0).normal(0, 2, (4, 1, self.noise_size)):
            step = self.pure_step(rows, tf.constant(noise, tf.float32) if noise.size else None)
            distribution, _ = self.pure_distribution(rows._replace(info=step.info))
            if not np.allclose(distribution.score(step.action), step.log_prob, 1e-3, 1e-3):
                raise ValueError(
                    f"{type(self).__name__}.pure_distribution does not score an action as "
                    "pure_step did, so every ratio would be wrong. Override both alike."
                )

    def _has_latent(self) -> bool:
        return self.policy.traits().has_latent

    def _inner_rows(self, rows: Rows) -> Rows:
        return rows._replace(
            state=rows.state["policy"] if self._has_own_state else rows.state,
            info=rows.info and {name: rows.info[name] for name in self.policy.info_spec},
        )

    def _outer_state(self, rows: Rows, inner: Nest) -> Nest:
        return {**rows.state, "policy": inner} if self._has_own_state else inner
