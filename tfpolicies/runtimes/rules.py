"""The observations that an export refuses, as data, so that a client can tell before it sends.

A server that batches runs several clients' rows together, and one bad row fails them all.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfpolicies._core.layout import BOUNDS_RULE
from tfpolicies.specs import Array, Spec, from_json, to_json


class Mask(NamedTuple):
    """The tensors that hold one action's mask.

    Attributes:
        tensors: Their names. A row of the mask is their rows, flattened and joined.
        starts: Where the choices of each element of the action start in that row.
        stops: Where they stop. Each element needs one choice that is not zero.
    """

    tensors: list[str]
    starts: list[int]
    stops: list[int]

    def empty(self, inputs: Mapping[str, Array]) -> Array:
        """Bool `[N, elements]`: true where the mask allows nothing."""
        parts = [inputs[name].reshape(len(inputs[name]), -1) for name in self.tensors]
        allowed = np.concatenate([np.zeros((len(parts[0]), 1), bool), *parts], 1) != 0
        before = allowed.cumsum(1)
        return before[:, self.stops] == before[:, self.starts]


class Rules(NamedTuple):
    """What each row of the observation must satisfy.

    Attributes:
        values: The tensors whose floats must be finite, or whose categories must exist.
        masks: The masks that must allow something.
        bounds: The tensors that hold an action's bounds, and the spec of that action. A row needs
            a pair of bounds that leaves it a value.
    """

    values: list[str]
    masks: list[Mask]
    bounds: dict[str, Spec]

    @classmethod
    def usual(cls, specs: Mapping[str, Spec]) -> Rules:
        """What follows from the specs alone, which do not say what is a mask."""
        values = [
            name
            for name, spec in specs.items()
            if spec.is_continuous or (spec.kind != "box" and spec.dtype != bool)
        ]
        return cls(values, [], {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any], specs: Mapping[str, Spec]) -> Rules:
        """Reverses `to_json`; raises unless the rules fit the tensors' specs."""
        masks = [Mask(**mask) for mask in data["masks"]]
        bounds = {name: from_json(action) for name, action in data.get("bounds", {}).items()}
        rules = cls(list(data["values"]), masks, bounds)
        if unknown := {*rules.values, *rules.bounds} - set(specs):
            raise KeyError(min(unknown))
        for name, action in rules.bounds.items():
            if not action.size or specs[name].size % (2 * action.size):
                raise ValueError(f"{name} cannot hold bounds for {action}")
        for mask in rules.masks:
            size = sum(specs[name].size for name in mask.tensors)
            if not all(0 <= a < b <= size for a, b in zip(mask.starts, mask.stops, strict=True)):
                raise ValueError(f"the mask in {mask.tensors} has only {size} places")
        return rules

    def to_json(self) -> dict[str, Any]:
        """The rules as dicts and lists."""
        return {
            "values": self.values,
            "masks": [mask._asdict() for mask in self.masks],
            "bounds": {name: to_json(action) for name, action in self.bounds.items()},
        }

    def require(
        self, inputs: Mapping[str, Array], specs: Mapping[str, Spec], labels: Mapping[str, str]
    ) -> None:
        """Raises `ValueError` as the graph would; `labels` is what to call each tensor."""
        for name in self.values:
            rows, spec = inputs[name], specs[name]
            if spec.is_continuous:
                if not np.isfinite(rows).all():
                    raise ValueError(
                        f"{labels[name]}: expected finite numbers, got NaN or infinity."
                    )
            elif (rows < spec.low).any() or (rows > spec.high).any():
                raise ValueError(
                    f"{labels[name]}: expected values from {spec.low.min()} to "
                    f"{spec.high.max()}, within {spec}."
                )
        for mask in self.masks:
            if mask.empty(inputs).any():
                label = ", ".join(labels[name] for name in mask.tensors)
                raise ValueError(f"{label}: a row allows no action; each needs at least one.")
        for name, action in self.bounds.items():
            pairs = inputs[name].reshape(-1, specs[name].size // (2 * action.size), 2, action.size)
            low = np.maximum(pairs[:, :, 0], action.low.ravel()).astype(np.float32)
            high = np.minimum(pairs[:, :, 1], action.high.ravel()).astype(np.float32)
            if np.all(np.any(low > high, axis=2), axis=1).any():
                label = BOUNDS_RULE.format(labels[name])
                raise ValueError(f"{label}: a row allows no action; each needs at least one.")
