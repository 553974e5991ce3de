"""A policy that sees its last few observations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies._core.layers import register
from tfpolicies._core.layout import find_leaves
from tfpolicies._core.rows import Rows, select_rows
from tfpolicies._system import checks
from tfpolicies.distributions import Distribution
from tfpolicies.policies import time_axis
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.policies.wrapper import PolicyWrapper
from tfpolicies.specs import Key, Nest, Spec
from tfpolicies.step import Step


@register
class HistoryPolicy(PolicyWrapper):
    """Takes one observation at a time, and shows a policy a window of the last few.

    The earlier ones are in the state, so every runtime and export keeps them. An episode's first
    observation fills the window.

    Args:
        policy: A policy that observes `[steps, ...]`, oldest first.
        steps: The window's length.
        keys: The leaves that have a window, as keys or paths. The policy sees the others as they
            are now. Default: all but its masks and bounds.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self, policy: Policy, steps: int = 2, *, keys: Sequence[Key] | None = None, **kwargs: Any
    ) -> None:
        require_policy(policy, "policy")
        steps, layout = checks.integer(steps, "steps"), policy.caller.spaces["observation"]
        windowed, specs = _windowed_leaves(policy, keys), list(layout.specs)
        for index in windowed:
            specs[index] = time_axis.one_step(specs[index], steps, layout.names[index])
        # Never empty, which LiteRT could not hold.
        past = tuple(time_axis.remembered(specs[index], max(steps - 1, 1)) for index in windowed)
        super().__init__(policy, state_space={"past": past, "started": Spec((), bool)}, **kwargs)
        self.steps, self._windowed = steps, windowed
        self.set_specs(
            layout.unflatten(specs), self.action_spec, self.state_spec,
            info_space=self.info_spec, base_noise=self.base_noise,
        )  # fmt: skip

    def map_windows(self, function: Callable[[Any, Spec], Any], observations: Nest) -> Nest:
        """The observations with `function(leaf, spec)` in place of each leaf that has a window."""
        layout = self.caller.spaces["observation"]
        leaves = layout.flatten(observations)
        for index in self._windowed:
            leaves[index] = function(leaves[index], layout.specs[index])
        return layout.unflatten(leaves)

    def update_normalizer(self, observations: Nest) -> None:
        def fill(leaf: Any, spec: Spec) -> Any:
            if leaf is None:
                return None
            axis = -1 - len(spec.shape)
            return np.repeat(np.expand_dims(leaf, axis), self.steps, axis)

        layout = self.caller.spaces["observation"]
        layout.batch_shape([x if x is None else np.shape(x) for x in layout.flatten(observations)])
        self.policy.update_normalizer(self.map_windows(fill, observations))

    def pure_step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        windows, own = self._slide(rows)
        step = super().pure_step(windows, noise)
        return step._replace(state={**step.state, **own})

    def pure_distribution(self, rows: Rows) -> tuple[Distribution, Nest]:
        windows, own = self._slide(rows)
        distribution, state = super().pure_distribution(windows)
        return distribution, {**state, **own}

    def _slide(self, rows: Rows) -> tuple[Rows, Nest]:
        """The rows as the wrapped policy observes them, and the own part of the next state."""

        def advance(newest: tuple[tf.Tensor, ...], own: Nest) -> tuple[Nest, Nest]:
            earlier = select_rows(own["started"], own["past"], newest)
            joined = [tf.concat(pair, axis=1) for pair in zip(earlier, newest, strict=True)]
            past, started = tuple(each[:, 1:] for each in joined), tf.ones_like(own["started"])
            return [each[:, -self.steps :] for each in joined], {"past": past, "started": started}

        leaves = self.caller.spaces["observation"].flatten(rows.observation)
        newest = tuple(leaves[index][:, None] for index in self._windowed)
        windows, own = rows.scan(advance, newest, {x: rows.state[x] for x in ("past", "started")})
        observation = self.map_windows(lambda *_: windows.pop(0), rows.observation)
        return rows._replace(observation=observation), own


def _windowed_leaves(policy: Policy, keys: Sequence[Key] | None) -> tuple[int, ...]:
    layout = policy.caller.spaces["observation"]
    limits = {layout.paths.index(path) for path in (*policy.mask_paths, *policy.bounds_paths)}
    if isinstance(keys, str):
        raise TypeError(f"keys: expected a list, such as [{keys!r}].")
    if keys is None:
        found = set(range(len(layout.specs))) - limits
    else:
        found = {index for key in keys for index in find_leaves(layout, key, "keys")}
    if not found or found & limits:
        raise ValueError(
            "keys: expected one or more leaves that are neither masks nor bounds, got "
            f"{[layout.names[index] for index in sorted(found)]}."
        )
    return tuple(sorted(found))
