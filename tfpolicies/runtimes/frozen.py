"""A policy's step with constant weights and named tensors, as LiteRT and ONNX files hold it."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import models, tensors
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.runtimes import lowering, probes, refusals
from tfpolicies.runtimes.interface import PARTS, SAMPLE, Arrays, Interface
from tfpolicies.specs import Spec


class FrozenStep:
    """The step under the names of an export, in working dtypes.

    Attributes:
        interface: Those names and dtypes.
        in_spaces: The same names with the policy's own specs.
    """

    def __init__(self, policy: Policy) -> None:
        require_policy(policy, "policy")
        self._policy, self._arguments = policy, models.arguments(policy)
        self.interface = Interface(*(self._arguments.working[part].nest for part in PARTS))
        self.in_spaces = Interface(*(getattr(policy, f"{part}_spec") for part in PARTS))
        self.in_spaces.rules.bounds.update(refusals.find_bounds(policy, self.in_spaces))
        self._weights = [_checked_value(weight) for weight in lowering.step_weights(policy)]

    def example(self, signature: str, batch_size: int) -> Arrays:
        """Valid inputs of a signature, at the start of an episode."""
        rows = self.interface.signatures[SAMPLE].inputs
        probe = probes.inputs(self.in_spaces, batch_size)
        probe = {name: probe[name].astype(row.dtype) for name, row in rows.items()}
        return probes.select(probe, self.interface, signature)

    def require_valid(self, rows: Arrays) -> None:
        """Raises `ValueError` for observation tensors that the policy would refuse."""
        self.in_spaces.rules = refusals.find_rules(self._policy, self.in_spaces)
        self.in_spaces.require_valid(rows)

    def __call__(self, named: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The action, the state and `log_prob`; with a `seed` or `noise`, also the info."""
        size = tensors.shape(next(iter(named.values())))[0]

        def fill(spec: Spec, leaf: tf.Tensor | None) -> tf.Tensor:
            return tf.zeros([size, *spec.shape], spec.dtype) if leaf is None else leaf

        call = self._arguments.read(
            self.interface.observation.gather(named, fill),
            state=self.interface.state.gather(named, fill),
            first=named.get("first"),
            seed=named.get("seed"),
        )
        greedy = not named.keys() & {"seed", "noise"}
        noise = tf.convert_to_tensor(named["noise"]) if "noise" in named else None
        step = lowering.step_with_weights(self._policy, self._weights, call, greedy, noise)
        outputs = {}
        for name in ("action", "state") if greedy else ("action", "state", "info"):
            part = getattr(self.interface, name)
            outputs.update(part.by_name(part.flatten(getattr(step, name))))
        return {**outputs, "log_prob": step.log_prob}


def _checked_value(weight: keras.Variable) -> np.ndarray:
    value = weight.numpy()
    if np.isnan(value).any():
        raise ValueError(f"The policy's weight {weight.path} holds NaN; it has diverged.")
    return value
