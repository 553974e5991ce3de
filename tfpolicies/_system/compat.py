"""Every use of a private or departing name of TensorFlow, Keras or LiteRT.

Every supported version has the private ones, and `compat_test.py` uses each. Only LiteRT may be
missing, since TensorFlow will drop its converter.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NoReturn, TypeAlias

import keras
import tensorflow as tf
import tree
from keras.src.backend.common import global_state
from keras.src.saving import serialization_lib
from tensorflow.core.function.trace_type import custom_nest_trace_type, trace_type_builder
from tensorflow.core.protobuf import config_pb2, rewriter_config_pb2
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager import execute, record
from tensorflow.python.framework import config

Concrete: TypeAlias = tf.types.experimental.ConcreteFunction
Way = Literal["fused", "unfused", "inline"]
_NAMING_ATTRIBUTES = ("_user_specified_name", "_class", "_gradient_op_type")


class LiteRtMissing(ImportError):
    """LiteRT's interpreter or its converter is not installed."""


class DirectCall:
    """Runs a concrete function on eager tensors that are known to fit it, and gives a flat list.

    The public call spends longer on checking the signature than a small policy takes to run.
    """

    def __init__(self, function: Concrete) -> None:
        self._function, self._context = function, eager_context.context()
        self._outputs, name = len(function.outputs), function._inference_function.name
        if "_XlaMustCompile" in function._inference_function.cached_definition.attr:
            self._listed = _NamedByContent.of(function)
            name = self._listed.name
        # Under tf.distribute, each call decides which of a variable's copies it reads.
        is_fixed = not function.graph.deferred_external_captures
        self._captured = function.captured_inputs if is_fixed else None
        usual = self._context.function_call_options.config_proto_serialized
        unfused = config_pb2.ConfigProto.FromString(usual)
        unfused.graph_options.rewrite_options.remapping = rewriter_config_pb2.RewriterConfig.OFF
        inputs, outputs = (
            [each.dtype.as_datatype_enum for each in side]
            for side in (function.inputs, function.outputs)
        )
        # TensorFlow hands a function to another thread, but runs an operation that calls it here.
        call = "f", name, "Tin", inputs, "Tout", outputs, "config", ""
        plain = "executor_type", "", "config_proto", unfused.SerializeToString()
        self._ways = {
            "fused": (name, ("executor_type", "", "config_proto", usual)),
            "unfused": (name, plain),
            "inline": ("StatefulPartitionedCall", call + plain),
        }

    def __call__(self, inputs: list[tf.Tensor], way: Way = "fused") -> list[tf.Tensor]:
        """`"unfused"` keeps layers' operations apart, and `"inline"` also stays in this thread."""
        if self._captured is None or record.could_possibly_record():
            result = self._function._call_flat(inputs, self._function.captured_inputs)
            return [x for x in tf.nest.flatten(result, expand_composites=True) if x is not None]
        name, options = self._ways[way]
        given = inputs + self._captured
        return execute.quick_execute(name, self._outputs, given, options, self._context)


class _NamedByContent:
    """Lists a function a second time, under a name that all equal functions get.

    XLA keeps what it compiled for each name until the process ends. So equal learners, made one
    after the other, compile once and leave that memory behind once.
    """

    _alive: ClassVar[weakref.WeakValueDictionary[str, Any]] = weakref.WeakValueDictionary()

    def __init__(self, function: Concrete, name: str) -> None:
        self.name, self._function = name, function  # That keeps the bodies of its loops listed.
        definition = copy.deepcopy(function.function_def)
        definition.signature.name = name
        eager_context.context().add_function_def(definition)
        weakref.finalize(self, eager_context.context().remove_function, name).atexit = False
        self._alive[name] = self

    @classmethod
    def of(cls, function: Concrete) -> _NamedByContent:
        name = f"compiled_{_fingerprint(function.graph, {})}"
        return cls._alive.get(name) or cls(function, name)


def _fingerprint(graph: Any, known: dict[str, str]) -> str:
    """A hash of all that a function's graph computes, without the names, which hold counters."""
    operations, digest = graph.get_operations(), hashlib.sha256()
    places = {operation: place for place, operation in enumerate(operations)}

    def sources(tensors: Sequence[tf.Tensor]) -> list[tuple[int, int]]:
        return [(places[each.op], each.value_index) for each in tensors]

    for operation in operations:
        node = copy.deepcopy(operation.node_def)
        for field in ("name", "input", "experimental_debug_info"):
            node.ClearField(field)
        for name in _NAMING_ATTRIBUTES:
            node.attr.pop(name, None)
        for value in node.attr.values():
            for called in [value.func] if value.HasField("func") else value.list.func:
                if called.name not in known:
                    known[called.name] = _fingerprint(graph._get_function(called.name).graph, known)
                called.name = known[called.name]
        edges = sources(operation.inputs), sorted(places[x] for x in operation.control_inputs)
        digest.update(node.SerializeToString(deterministic=True) + repr(edges).encode())
    effects = sorted(places[each] for each in graph.control_outputs)
    digest.update(repr((sources(graph.inputs), sources(graph.outputs), effects)).encode())
    return digest.hexdigest()


def session_callable(
    session: tf.compat.v1.Session, feeds: list[str], fetches: list[str]
) -> Callable[..., Sequence[Any]]:
    """A function from the arrays for `feeds` to those of `fetches`.

    The public way costs more than a small policy. It also checks shapes in Python, so its errors
    are not worded as a server's.
    """
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches)
    return session._make_callable_from_options(options)


def under_xla() -> bool:
    """Whether the graph being traced is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_eager_execution_disabled() -> bool:
    """Whether `tf.compat.v1.disable_eager_execution` has been called."""
    return eager_context.default_execution_mode != eager_context.EAGER_MODE


def is_op_determinism_enabled() -> bool:
    """Whether `tf.config.experimental.enable_op_determinism` has been called."""
    return config.is_op_determinism_enabled()


def requires_xla(graph: tf.compat.v1.GraphDef) -> bool:
    """Whether the graph calls a function that was made with `jit_compile=True`."""
    functions = graph.library.function
    items = [*graph.node, *functions, *(node for each in functions for node in each.node_def)]
    return any("_XlaMustCompile" in each.attr and each.attr["_XlaMustCompile"].b for each in items)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and every layer inside it, each once, in Keras's order."""
    return layer._flatten_layers()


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
    return list(layer._trainable_variables)


class CheckpointsWeights:
    """Makes `tf.train.Checkpoint` store a Keras layer's variables, by position.

    By itself it misses the layers that are held in lists and dicts.
    """

    def _trackable_children(self, *args: object, **kwargs: object) -> dict[str, tf.Variable]:
        variables = self.variables  # type: ignore[attr-defined]
        return {f"variable_{index}": each.value for index, each in enumerate(variables)}


class StrictRestore:
    """A mixin for a trackable that has all its variables from the start.

    TensorFlow sets aside the weights that an object has no place for, in case it makes them later,
    and `Checkpointer` reports nothing. It has no public hook for that, so this overrides its own.
    """

    @property
    def _deferred_dependencies(self) -> dict[str, Any]:
        return _NothingDeferred()


class _NothingDeferred(dict[str, Any]):
    def setdefault(self, key: str, default: Any = None) -> NoReturn:
        raise ValueError(
            f"This checkpoint holds another network's weights, under {key!r}, where one of "
            "tfpolicies now stands, which would stay untrained. Use a new checkpoint directory. To "
            "keep the weights, restore the old agent and import it with tf_agents.from_agent."
        )


class Composite(tf.__internal__.CompositeTensor):
    """A value that `tf.function` takes apart into tensors, as its type spec says."""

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
    """A context in which Keras's configs keep a layer that is used twice as one layer."""
    # Leaving an inner scope would end the outer one, such as that of a file that is loading.
    if global_state.get_global_attribute("shared_objects/id_to_obj_map") is not None:
        return contextlib.nullcontext()
    return serialization_lib.ObjectSharingScope()


def litert_interpreter() -> type:
    """LiteRT's `Interpreter` class. Some platforms have no wheel of it."""
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as error:
        raise LiteRtMissing(f"LiteRT is missing (pip install ai-edge-litert): {error}") from None
    return Interpreter


def litert_converter() -> Any:
    """The `TFLiteConverter` class, which is due to leave TensorFlow."""
    converter = getattr(getattr(tf, "lite", None), "TFLiteConverter", None)
    if converter is None:
        raise LiteRtMissing(f"LiteRT's converter is missing from TensorFlow {tf.__version__}.")
    return converter


def custom_nest_type(value: Any, context: Any) -> Any:
    """The trace type of `value.__tf_flatten__`, which `tf.function` ignores in a mapping."""
    metadata, parts = value.__tf_flatten__()
    types = tuple(trace_type_builder.from_value(part, context) for part in parts)
    return custom_nest_trace_type.CustomNestTraceType(type(value), metadata, types)


def action_spec_of(network: Any) -> Any:
    """The action spec that a network of TF-Agents was constructed with, or `None`."""
    arguments = network._saved_kwargs
    return arguments.get("output_tensor_spec", arguments.get("action_spec"))
