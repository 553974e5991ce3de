"""The base of policies that change what another policy does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfpolicies._core.layers import register
from tfpolicies._core.rows import Rows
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_policy(policy, "policy")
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
            base_noise=policy.base_noise,
        )

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        return self.policy.mask_paths

    @property
    def has_memory(self) -> bool:
        return self._has_own_state or self.policy.has_memory

    def pure_step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        step = self.policy.pure_step(self._inner_rows(rows), noise)
        return step._replace(state=self._outer_state(rows, step.state))

    def pure_distribution(self, rows: Rows) -> tuple[Distribution, Nest]:
        distribution, state = self.policy.pure_distribution(self._inner_rows(rows))
        return distribution, self._outer_state(rows, state)

    def _inner_rows(self, rows: Rows) -> Rows:
        return rows._replace(
            state=rows.state["policy"] if self._has_own_state else rows.state,
            info=rows.info and {name: rows.info[name] for name in self.policy.info_spec},
        )

    def _outer_state(self, rows: Rows, inner: Nest) -> Nest:
        return {**rows.state, "policy": inner} if self._has_own_state else inner
