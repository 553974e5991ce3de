"""Runs functions of checked calls as graphs, traced once for all batch sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import tensorflow as tf

from tfpolicies import errors
from tfpolicies.arguments import Call

Builder = Callable[[Iterator[tf.Tensor]], Any]


class Graph:
    """One trace of `function`, for calls with the arguments and batch rank of `example`.

    The function may return tensors and distributions, in dicts and tuples.
    """

    def __init__(self, function: Callable[[Call], Any], example: Call) -> None:
        def flat_function(*leaves: tf.Tensor) -> list[tf.Tensor]:
            outputs: list[tf.Tensor] = []
            self._build = _take_apart(function(example.with_flat(list(leaves))), outputs)
            return outputs

        traced = tf.function(flat_function, autograph=False)
        self._concrete = traced.get_concrete_function(*example.signature())

    def __call__(self, call: Call) -> Any:
        return self._build(iter(run(self._concrete, call.flat)))


def run(concrete: Any, leaves: list[Any]) -> Any:
    """Calls a concrete function on arrays or tensors that are known to fit it."""
    inputs = [each if isinstance(each, tf.Tensor) else tf.constant(each) for each in leaves]
    try:
        # The public call checks the signature again, which takes longer than a small policy
        # does. This one still records gradients.
        return concrete._call_flat(inputs, concrete.captured_inputs)
    except tf.errors.InvalidArgumentError as error:
        raise errors.as_value_error(error) from None


def _take_apart(value: Any, leaves: list[tf.Tensor]) -> Builder:
    """Appends the tensors in `value` to `leaves`; returns how to put others in their place."""
    if isinstance(value, dict):
        builders = {key: _take_apart(part, leaves) for key, part in value.items()}
        return lambda new: {key: build(new) for key, build in builders.items()}
    if isinstance(value, tuple):
        parts, make = [_take_apart(part, leaves) for part in value], getattr(value, "_make", tuple)
        return lambda new: make([build(new) for build in parts])
    if hasattr(value, "map_parameters"):

        def collect(_: Any, leaf: tf.Tensor) -> tf.Tensor:
            leaves.append(tf.convert_to_tensor(leaf))
            return leaf

        value.map_parameters(collect)
        return lambda new: value.map_parameters(lambda *_: next(new))
    leaves.append(value)
    return next


class Cache:
    """A dict that Keras and `tf.Module` neither wrap, walk nor save."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The item for `key`, made on first use."""
        if key not in self._items:
            self._items[key] = make()
        return self._items[key]


def should_trace() -> bool:
    """False inside the caller's own graph, and while they debug with eager functions."""
    return tf.executing_eagerly() and not tf.config.functions_run_eagerly()
