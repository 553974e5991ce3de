"""A `PyEnvironment` of TF-Agents as a Gymnasium environment. TF-Agents is not imported."""

from __future__ import annotations

import contextlib
from typing import Any

import gymnasium
import numpy as np
import tree

from tfpolicies import specs
from tfpolicies.specs import Nest, Spec


def as_gymnasium(env: Any) -> Any:
    """A `PyEnvironment` behind Gymnasium's API; any other environment as it is."""
    kinds = {kind.__name__ for kind in type(env).__mro__}
    if "TFEnvironment" in kinds or ("PyEnvironment" in kinds and env.batched):
        raise TypeError(
            f"env: expected one PyEnvironment or a list of them, got a {type(env).__name__}, which "
            "is batched. Pass the environments that it was made from."
        )
    return _Adapter(env) if "PyEnvironment" in kinds else env


class _Adapter(gymnasium.Env[Nest, Nest]):
    """A last step with discount 0 is terminal. Any other was cut short, as by a time limit."""

    def __init__(self, env: Any) -> None:
        self.env, self._action_spec = env, env.action_spec()
        observed = specs.from_space(env.observation_spec(), "observation")
        self.observation_space = tree.map_structure(_counts_as_numbers, observed)
        self.action_space = specs.from_space(self._action_spec, "action")

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        if seed is not None:
            with contextlib.suppress(NotImplementedError):  # Most have no `seed` of their own.
                self.env.seed(seed)
        return self.env.reset().observation, {}

    def step(self, action: Nest) -> tuple[Nest, Any, bool, bool, dict[str, Any]]:
        pairs = zip(tree.flatten(action), tree.flatten(self._action_spec), strict=True)
        leaves = [np.asarray(leaf, spec.dtype) for leaf, spec in pairs]
        step = self.env.step(tree.unflatten_as(self._action_spec, leaves))
        is_last, is_final = bool(step.is_last()), not np.any(step.discount)
        ends = is_last and is_final, is_last and not is_final
        return step.observation, step.reward, *ends, self._info()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _info(self) -> Any:
        with contextlib.suppress(NotImplementedError):
            return self.env.get_info() or {}
        return {}


def _counts_as_numbers(spec: Spec) -> Spec:
    """Integers that were given only one bound are quantities, and not billions of categories."""
    if spec.kind == "discrete" and np.any(spec.high.astype(float) - spec.low >= 2**31 - 1):
        return Spec(spec.shape, spec.dtype, spec.low, spec.high)
    return spec
