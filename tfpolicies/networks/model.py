"""What policies and critics have in common."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import tracing
from tfpolicies.arguments import Arguments, Call
from tfpolicies.networks.encoder import Encoder
from tfpolicies.networks.layer import Layer
from tfpolicies.networks.rows import Unpacked, unpack
from tfpolicies.specs import Nest, Path


class SpecModel(Layer):
    """A Keras layer whose inputs and state are described by specs."""

    _reader: Arguments

    @property
    def observation_spec(self) -> Nest:
        """The observation's nest of `specs.Spec`."""
        return self._reader.spaces["observation"].nest

    @property
    def action_spec(self) -> Nest:
        """The action's nest of specs; `()` for a critic of states."""
        return self._reader.spaces["action"].nest

    @property
    def state_spec(self) -> Nest:
        """The state's nest of specs; `()` without memory."""
        return self._reader.spaces["state"].nest

    def initial_state(self, batch_size: Any = None) -> Nest:
        """The state before the first step, which is all zeros.

        Args:
            batch_size: An int, a batch shape, or `None` for one unbatched observation.
        """
        if not isinstance(batch_size, (Sequence, tf.TensorShape)):
            batch_size = [] if batch_size is None else [batch_size]
        layout = self._reader.spaces["state"]
        return layout.map(lambda spec: tf.zeros([*batch_size, *spec.shape], spec.dtype))

    def update_normalizer(self, observations: Nest) -> None:
        """Adds observations to the statistics that `normalize=True` keeps, if there are any."""
        layout = self._reader.spaces["observation"]
        leaves, _ = layout.arrays(observations)
        for leaf, name in zip(leaves, layout.names, strict=True):
            if not np.isfinite(leaf).all():
                raise ValueError(f"{name}: expected finite numbers, got NaN or infinity.")
        self._update_normalizers(dict(zip(layout.paths, leaves, strict=True)))

    def _update_normalizers(self, leaves: Mapping[Path, np.ndarray]) -> None:
        """A frozen part keeps its statistics, since they are part of its function."""
        for encoder in self._encoders():
            if encoder.trainable:
                encoder.update(leaves)

    def _encoders(self) -> list[Encoder]:
        return []

    def _run(self, key: Hashable, function: Callable[[Unpacked], Any], call: Call) -> Any:
        """Runs `function` in the caller's graph, or else in one traced for such calls."""

        def inline(call: Call) -> Any:
            return function(unpack(self._reader, call))

        if not tracing.should_trace():
            return inline(call)
        key = (key, len(call.batch_shape), *call.leaves)
        return self._cache.get(key, lambda: tracing.Graph(inline, call))(call)

    def _finish(self, reader: Arguments) -> None:
        """Ends a constructor."""
        self._reader = reader
        self._pass_on_freezing()
        self.built = True


def tf_variables(variables: Sequence[Any]) -> list[tf.Variable]:
    """The TensorFlow variables inside Keras 3 ones, which `tf.Module` and tapes need."""
    return [each.value if isinstance(each, keras.Variable) else each for each in variables]
