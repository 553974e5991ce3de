"""One distribution over a nest of independent parts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    batch_sizes,
    broadcast,
    declare,
    is_reparameterized,
    needs_broadcast,
    require_same_spec,
    set_untracked,
)
from tfpolicies.specs import Nest


class Joint(Distribution):
    """The product of independent distributions, whose values keep the parts' structure.

    Args:
        parts: Dicts and tuples of our distributions over single arrays.
        name: The distribution's name.
    """

    _parameter_properties = declare(parts=0)
    _leaves: list[Distribution]

    def __init__(self, parts: Nest, *, name: str | None = None) -> None:
        leaves = tree.flatten(parts)
        if not leaves or not all(
            isinstance(leaf, Distribution) and not isinstance(leaf.spec, (dict, tuple))
            for leaf in leaves
        ):
            raise TypeError(f"parts: expected a nest of tfpolicies distributions, got {parts}.")
        specs = tree.map_structure(lambda leaf: leaf.spec, parts)
        set_untracked(self, _leaves=leaves)
        super().__init__(
            specs, {"parts": parts, "name": name}, all(map(is_reparameterized, leaves))
        )
        self.noise_size = sum(leaf.noise_size for leaf in leaves)
        set_untracked(self, record_spec=self._map(lambda leaf: leaf.record_spec))

    @property
    def parts(self) -> Nest:
        """The nest of distributions."""
        return self._layout.unflatten(self._leaves)

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return np.concatenate([leaf.base_noise for leaf in self._leaves])

    def leaves(self) -> list[Distribution]:
        return [each for part in self._leaves for each in part.leaves()]

    def log_prob_parts(self, value: Nest) -> Nest:
        """Each part's log-prob, in the value's structure."""
        return self._map(lambda leaf, part: leaf.log_prob(part), self._layout.flatten(value))

    def entropy_parts(self) -> Nest:
        """Each part's entropy, in the value's structure."""
        return self._layout.unflatten(leaf.entropy() for leaf in self._aligned())

    def draw(self, noise: tf.Tensor | None) -> Draw:
        draws, start = [], 0
        for leaf in self._aligned() if noise is None else self._leaves:
            end = start + leaf.noise_size
            draws.append(leaf.draw(None if noise is None else noise[..., start:end]))
            start = end
        values, log_probs, records = zip(*draws, strict=True)
        unflatten = self._layout.unflatten
        return Draw(unflatten(values), total(log_probs), unflatten(records))

    def score(self, value: Nest) -> tf.Tensor:
        pairs = zip(self._leaves, self._layout.flatten(value), strict=True)
        return total(leaf.score(part) for leaf, part in pairs)

    def with_record(self, record: Nest) -> Distribution:
        records = self._layout.flatten(record)
        return self.copy(parts=self._map(lambda leaf, part: leaf.with_record(part), records))

    def standard(self) -> Distribution | None:
        standards = [leaf.standard() for leaf in self._leaves]
        return None if None in standards else self.copy(parts=self._layout.unflatten(standards))

    def diagnostics(self) -> dict[str, tf.Tensor]:
        per_leaf = {
            "/".join(map(str, (*path, name))): value
            for path, leaf in zip(self._layout.paths, self._aligned(), strict=True)
            for name, value in leaf.diagnostics().items()
        }
        return {**super().diagnostics(), **per_leaf}

    def _aligned(self) -> list[Distribution]:
        """The parts, each with the whole batch shape."""
        full = self.batch_shape
        return [
            broadcast(leaf, batch_sizes(self)) if needs_broadcast(leaf.batch_shape, full) else leaf
            for leaf in self._leaves
        ]

    def _map(self, function: Callable[..., Nest], *lists: list[Nest]) -> Nest:
        return self._layout.unflatten(map(function, self._leaves, *lists))

    def _entropy(self) -> tf.Tensor:
        return total(leaf.entropy() for leaf in self._leaves)

    def _mean(self) -> Nest:
        return self._layout.unflatten(leaf.mean() for leaf in self._aligned())

    def _variance(self) -> Nest:
        return self._layout.unflatten(leaf.variance() for leaf in self._aligned())

    def _batch_shape(self) -> tf.TensorShape:
        shapes = [leaf.batch_shape for leaf in self._leaves]
        return functools.reduce(tf.broadcast_static_shape, shapes)

    def _batch_shape_tensor(self) -> tf.Tensor:
        shapes = [leaf.batch_shape_tensor() for leaf in self._leaves]
        return functools.reduce(tf.broadcast_dynamic_shape, shapes)


@tfp.distributions.RegisterKL(Joint, Joint)
def _kl(p: Joint, q: Joint, name: str | None = None) -> tf.Tensor:
    require_same_spec(p.spec, q.spec)
    return total(a.kl_divergence(b) for a, b in zip(p._leaves, q._leaves, strict=True))


def total(scores: Iterable[tf.Tensor]) -> tf.Tensor:
    """The sum, in the widest dtype among them."""
    scores = list(scores)
    dtype = tf.float64 if any(each.dtype == tf.float64 for each in scores) else tf.float32
    return functools.reduce(operator.add, [tf.cast(each, dtype) for each in scores])
