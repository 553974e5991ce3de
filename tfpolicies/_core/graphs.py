"""Traces functions into graphs, and calls those with little overhead."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfpolicies._core import validity
from tfpolicies._system import compat, forks
from tfpolicies.specs import Nest, TensorLike

Concrete: TypeAlias = tf.types.experimental.ConcreteFunction
no_autograph = tf.autograph.experimental.do_not_convert


def trace(
    function: Callable[..., Nest], inputs: Sequence[tf.TensorSpec], jit_compile: bool = False
) -> Concrete:
    """The graph of a function of tensors."""
    forks.use_tensorflow()
    traced = tf.function(function, autograph=False, jit_compile=jit_compile or None)
    return traced.get_concrete_function(*inputs)


def run(concrete: Concrete, leaves: Sequence[TensorLike]) -> Nest:
    """Calls a graph on arrays or tensors that are known to fit it."""
    forks.use_tensorflow()
    inputs = [each if isinstance(each, tf.Tensor) else tf.constant(each) for each in leaves]
    try:
        return compat.call_concrete(concrete, inputs)
    except tf.errors.InvalidArgumentError as error:
        raise validity.as_value_error(error) from None


class Cache:
    """A dict that Keras and `tf.Module` neither wrap, walk nor save."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The item for `key`, made on first use."""
        if key not in self._items:
            self._items[key] = make()
        return self._items[key]

    def has(self, key: Hashable) -> bool:
        """Whether the item for `key` has been made."""
        return key in self._items


@contextlib.contextmanager
def without_new_traces() -> Iterator[None]:
    """A model's calls that have no graph yet run op by op, which is quicker for a single call."""
    yield
