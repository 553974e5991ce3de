"""Every use of a private or departing name of TensorFlow, Keras or LiteRT.

Any release may remove these. So each has a public fallback or fails loudly, and
`compat_test.py` takes each one away.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
import tree
from tensorflow.core.protobuf import config_pb2


class LiteRtMissing(ImportError):
    """LiteRT's interpreter or its converter is not installed."""


def _find(owner: object, name: str) -> Any:
    """The private attribute, or `None` if this version lacks it."""
    return getattr(owner, name, None)


def call_concrete(function: tf.types.experimental.ConcreteFunction, inputs: list[tf.Tensor]) -> Any:
    """Calls a concrete function on tensors that are known to fit it, recording gradients.

    The public call, which is the fallback, spends longer on checking the signature than a
    small policy takes to run.
    """
    call = _find(function, "_call_flat")
    return function(*inputs) if call is None else call(inputs, function.captured_inputs)


def session_callable(
    session: tf.compat.v1.Session, feeds: list[str], fetches: list[str]
) -> Callable[..., Sequence[Any]]:
    """A function from the arrays for `feeds` to those of `fetches`.

    The public way, which is the fallback, costs more than a small policy. It also checks
    shapes in Python, so its errors are not worded as a server's.
    """
    make = _find(session, "_make_callable_from_options")
    if make is None:
        return session.make_callable(fetches, feeds)
    return make(config_pb2.CallableOptions(feed=feeds, fetch=fetches))


def under_xla() -> bool | None:
    """Whether the graph being traced is for XLA; `None` if TensorFlow no longer tells."""
    context = _find(_find(tf, "__internal__"), "get_enclosing_xla_context")
    return None if context is None else context() is not None


def requires_xla(graph: tf.compat.v1.GraphDef) -> bool:
    """Whether the graph calls a function that was made with `jit_compile=True`."""
    markers = _xla_markers()
    if not markers:
        raise RuntimeError(
            f"Cannot tell XLA functions from others in TensorFlow {tf.__version__}, so an "
            "export cannot be checked. Upgrade tfpolicies."
        )
    return markers <= _true_attributes(graph)


@functools.cache
def _xla_markers() -> frozenset[str]:
    """The private attributes that mark such a function, learned from an example of each kind."""

    def attributes(jit_compile: bool) -> frozenset[str]:
        inner = tf.function(lambda: tf.constant(0.0), autograph=False, jit_compile=jit_compile)
        outer = tf.function(lambda: inner(), autograph=False).get_concrete_function()
        return _true_attributes(outer.graph.as_graph_def())

    return attributes(True) - attributes(False)


def _true_attributes(graph: tf.compat.v1.GraphDef) -> frozenset[str]:
    functions = graph.library.function
    items = [*graph.node, *functions, *(node for each in functions for node in each.node_def)]
    return frozenset(name for item in items for name, value in item.attr.items() if value.b)


def all_layers(layer: keras.Layer, *, in_keras_order: bool = False) -> list[keras.Layer]:
    """The layer and every layer inside it, each once.

    The fallback searches their attributes. Its order may differ from Keras's, so it is refused
    where `in_keras_order` says that positions matter.
    """
    flatten = _find(layer, "_flatten_layers")
    if flatten is not None:
        return flatten()
    if in_keras_order:
        raise _cannot_list("layers")
    found = {id(layer): layer}
    unvisited = [layer]
    while unvisited:
        for part in held_layers(unvisited.pop()):
            if id(part) not in found:
                found[id(part)] = part
                unvisited.append(part)
    return list(found.values())


def held_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers in this one's own attributes, lists and dicts."""
    layers = (leaf for leaf in attribute_leaves(layer) if isinstance(leaf, keras.Layer))
    return list({id(each): each for each in layers}.values())


def attribute_leaves(layer: keras.Layer) -> list[Any]:
    """Whatever the layer holds in its attributes, and in the lists and dicts among them."""
    leaves = []
    for value in vars(layer).values():
        if isinstance(value, (set, frozenset)):  # dm-tree would warn of it.
            continue
        try:
            leaves += tree.flatten(value)
        except TypeError:  # A dict whose keys cannot be sorted; Keras lists its layers elsewhere.
            continue
    return leaves


def own_trainable_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that the layer itself made to be trained, whether or not they are frozen."""
    weights = _find(layer, "_trainable_variables")
    if weights is None:
        raise _cannot_list("frozen weights")
    return list(weights)


def _cannot_list(what: str) -> RuntimeError:
    return RuntimeError(
        f"Keras {keras.__version__} does not list a model's {what} as tfpolicies needs, so it "
        "cannot record which parts are frozen. Upgrade tfpolicies."
    )


class CheckpointsWeights:
    """Makes `tf.train.Checkpoint` store a Keras layer's variables, by position.

    By itself it misses the layers that are held in lists and dicts.
    """

    def _trackable_children(self, *args: object, **kwargs: object) -> dict[str, tf.Variable]:
        return _by_position(self)


def ensure_checkpointed(layer: keras.Layer) -> None:
    """If TensorFlow ignores `CheckpointsWeights`, falls back to attributes of the same names."""
    variables = _by_position(layer)
    if variables.keys() - tf.train.TrackableView.children(layer).keys():
        for name, variable in variables.items():
            setattr(layer, name, variable)


def _by_position(layer: keras.Layer) -> dict[str, tf.Variable]:
    return {f"variable_{index}": each.value for index, each in enumerate(layer.variables)}


class Composite(_find(_find(tf, "__internal__"), "CompositeTensor") or object):  # type: ignore[misc]
    """A value that `tf.function` takes apart into tensors, as its type spec says.

    If TensorFlow no longer has the base class, it is a plain object, which cannot be returned.
    """

    def _make_type_spec(self) -> TypeSpec:
        raise NotImplementedError

    @property
    def _type_spec(self) -> TypeSpec:
        return self._make_type_spec()

    def _convert_variables_to_tensors(self) -> object:
        spec = self._type_spec
        return spec.build([tf.convert_to_tensor(each) for each in spec.take_apart(self)])


class TypeSpec(tf.TypeSpec):
    """Gives plain names to the methods that a `tf.TypeSpec` must implement."""

    def _serialize(self) -> tuple[object, ...]:
        return self.arguments()

    @property
    def _component_specs(self) -> Sequence[tf.TypeSpec]:
        return self.part_specs()

    def _to_components(self, value: object) -> Sequence[tf.Tensor]:
        return self.take_apart(value)

    def _from_components(self, components: Sequence[tf.Tensor]) -> object:
        return self.build(components)


class MixtureSelector:
    """What `tfd.MixtureSameFamily` reads from its selector, besides the public methods."""

    _probs = None

    def _selector_logits(self) -> tf.Tensor:
        raise NotImplementedError

    @property
    def _logits(self) -> tf.Tensor:
        return self._selector_logits()


def sharing_objects() -> contextlib.AbstractContextManager[object]:
    """A context in which Keras's configs keep a layer that is used twice as one layer.

    Without it, such a layer comes back as two, and `clone` raises.
    """
    library = sys.modules.get("keras.src.saving.serialization_lib")
    scope, state = _find(library, "ObjectSharingScope"), _find(library, "global_state")
    # Leaving an inner scope would end the outer one, such as that of a file that is loading.
    if (
        None in (scope, state)
        or state.get_global_attribute("shared_objects/id_to_obj_map") is not None
    ):
        return contextlib.nullcontext()
    return scope()


def litert_interpreter() -> type:
    """LiteRT's `Interpreter` class. Some platforms have no wheel of it."""
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as error:
        raise LiteRtMissing(f"LiteRT is missing (pip install ai-edge-litert): {error}") from None
    return Interpreter


def litert_converter() -> Any:
    """The `TFLiteConverter` class, which is due to leave TensorFlow."""
    converter = _find(_find(tf, "lite"), "TFLiteConverter")
    if converter is None:
        raise LiteRtMissing(f"LiteRT's converter is missing from TensorFlow {tf.__version__}.")
    return converter


def custom_nest_type(value: Any, context: Any) -> Any:
    """The trace type of `value.__tf_flatten__`, which `tf.function` ignores in a mapping.

    Raises:
        ImportError: This TensorFlow has moved it. Sharing a trace would be silently wrong.
    """
    library = sys.modules.get("tensorflow.core.function.trace_type.trace_type_builder")
    nest_type = _find(_find(library, "custom_nest_trace_type"), "CustomNestTraceType")
    from_value = _find(library, "from_value")
    if nest_type is None or from_value is None:
        raise ImportError(
            f"TensorFlow {tf.__version__} cannot trace a TensorDict whose batch shape is stated. "
            "Pass its to_dict() instead."
        )
    metadata, parts = value.__tf_flatten__()
    types = tuple(from_value(part, context) for part in parts)
    return nest_type(type(value), metadata, types)
