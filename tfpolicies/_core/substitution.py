"""Holds weights still: code reads given tensors in place of Keras's or a module's variables."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
import tree

from tfpolicies._core.layers import tf_variables
from tfpolicies._system import forks
from tfpolicies.specs import Nest, TensorLike

# The methods through which graph code reads a variable, and their forms for a tensor.
_READERS = {
    "value": tf.convert_to_tensor,
    "read_value": tf.convert_to_tensor,
    "sparse_read": lambda tensor, indices, name=None: tf.gather(tensor, indices),
    "gather_nd": lambda tensor, indices, name=None: tf.gather_nd(tensor, indices),
}
# By a variable's id: each graph that has a substitute for it, the innermost scope last.
_substitutes: dict[int, list[tuple[tf.Graph, TensorLike]]] = {}
_lock = forks.Lock()


class Stateless:
    """`function`, with values for the `weights` that it reads as a new first argument.

    The tensors among its other arguments are rows, `[N, ...]`.
    """

    def __init__(
        self, function: Callable[..., Nest], weights: Sequence[keras.Variable | tf.Variable]
    ) -> None:
        self.function, self.weights = function, weights
        self._graphs: dict[Hashable, Callable[..., Nest]] = {}

    def __call__(self, values: Sequence[tf.Tensor], *arguments: Nest) -> Nest:
        def run(values: Sequence[tf.Tensor], arguments: Nest) -> Nest:
            with with_weights(self.weights, values):
                return self.function(*arguments)

        if not (tf.executing_eagerly() and any(isinstance(x, tf.Variable) for x in self.weights)):
            return run(values, arguments)
        # Eager operations read a `tf.Variable` directly, so this takes a graph.
        specs = tree.map_structure(_any_rows, arguments)
        key = tuple(tree.flatten_with_path(specs))
        if key not in self._graphs:
            traced = tf.function(run, autograph=False)
            self._graphs[key] = traced.get_concrete_function(tuple(values), specs)
        return self._graphs[key](tuple(values), arguments)


@contextlib.contextmanager
def with_weights(
    weights: Sequence[keras.Variable | tf.Variable], values: Sequence[TensorLike]
) -> Iterator[None]:
    """`reading` for a model's weights, whether Keras layers, modules or bijectors read them."""
    with keras.StatelessScope():  # In an outer scope, Keras would give that scope's tensors.
        variables = tf_variables(weights)
    mapping = [pair for pair in zip(weights, values) if isinstance(pair[0], keras.Variable)]
    with reading(variables, values), keras.StatelessScope(state_mapping=mapping):
        yield


@contextlib.contextmanager
def reading(variables: Sequence[tf.Variable], values: Sequence[TensorLike]) -> Iterator[None]:
    """Makes the graph that is being traced read `values` where it would read `variables`.

    Other threads, eager code and inner `tf.function`s, whose traces outlive this scope, still
    read the variables themselves.
    """
    graph = _current_graph()
    entries = [(each, (graph, value)) for each, value in zip(variables, values, strict=True)]
    with _lock.current:
        for variable, entry in entries:
            _substitutes.setdefault(id(variable), []).append(entry)
            vars(variable).update({n: functools.partial(_read, variable, n) for n in _READERS})
    try:
        yield
    finally:
        with _lock.current:
            for variable, entry in entries:
                others = [each for each in _substitutes[id(variable)] if each is not entry]
                _substitutes[id(variable)] = others
                if not others:
                    del _substitutes[id(variable)]
                    for name in _READERS:
                        del vars(variable)[name]


def _any_rows(leaf: Nest) -> Nest:
    return tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype) if tf.is_tensor(leaf) else leaf


def _read(variable: tf.Variable, method: str, *args: Any, **kwargs: Any) -> tf.Tensor:
    if not tf.executing_eagerly():
        for graph, value in reversed(_substitutes.get(id(variable), ())):
            if graph is _current_graph():
                return _READERS[method](value, *args, **kwargs)
    return getattr(type(variable), method)(variable, *args, **kwargs)


def _current_graph() -> tf.Graph:
    """The graph being traced; the bodies of its loops and branches count as part of it."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph
