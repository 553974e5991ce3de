"""Builds the policy that equals a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies import heads, networks, values
from tfpolicies._core.layout import Layout
from tfpolicies._system import compat
from tfpolicies.interop.tf_agents.importing import comparing, layers, outputs
from tfpolicies.interop.tf_agents.importing.graph import MOST_NUMBERS, Graph
from tfpolicies.interop.tf_agents.importing.original import Original
from tfpolicies.interop.tf_agents.importing.outputs import Output
from tfpolicies.networks import encodings
from tfpolicies.policies.actor import ActorPolicy
from tfpolicies.policies.policy import Policy
from tfpolicies.policies.q_policy import QPolicy
from tfpolicies.specs import Array

_ROWS = 32


class _Dense(NamedTuple):
    """A head's dense layer: the tensors that it reads side by side, and its weights."""

    features: tuple[tf.Tensor, ...]
    kernel: Array
    bias: Array


def build(original: Original) -> Policy:
    """Raises `ValueError` for what cannot be matched, with the end of a sentence."""
    rows = original.batch_size or _ROWS
    if max(rows, comparing.ROWS) * sum(x.size for x in original.specs.values()) > MOST_NUMBERS:
        raise ValueError(f"comparing it would take more than {MOST_NUMBERS:,} numbers as inputs")
    examples = original.examples(rows, np.random.default_rng(0))
    examples = {original.inputs[name]: rows for name, rows in examples.items()}
    with contextlib.closing(Graph(original.graph_def, examples, original.weights)) as graph:
        specs = original.action.specs
        actions = [graph.tensor(original.outputs[name]) for name in original.action_names]
        found = [outputs.read(graph, *x, len(specs) == 1) for x in zip(actions, specs, strict=True)]
        if original.draws is None:
            kinds = [kind for each in actions for kind in graph.draws_of(each)]
            original.draws, original.explores = bool(kinds), any("Uniform" in x for x in kinds)
        policy, state = _policy(graph, original, found)
        comparing.require_same(policy, graph, original, found, state)
    return policy


def reason(error: Exception) -> str:
    """The error as the end of a sentence. TensorFlow's own go on for pages."""
    lines = str(getattr(error, "message", error)).strip().splitlines()
    wrapping = (" ", "\t", "Graph execution", "Detected at", "Node:", "Exception encountered")
    cause = next((line for line in lines if line and not line.startswith(wrapping)), repr(error))
    return cause.rstrip(".") + "."


def _policy(
    graph: Graph, original: Original, found: list[Output]
) -> tuple[Policy, list[tuple[str, str]]]:
    """The policy, and the original's input and output for each leaf of its state."""
    last = [_dense(graph, each) for each in found]
    read = frozenset().union(*(graph.ancestors(x) for each in last for x in each.features))
    is_read = lambda name: graph.tensor(original.inputs[name]).op in read
    state = [pair for pair in original.state_names if is_read(pair[0])]
    used = [index for index, name in enumerate(original.observation_names) if is_read(name)]
    if not used:
        raise ValueError("its action does not depend on the observation")
    embeddings = {x: str(i) for i, x in enumerate(dict.fromkeys(each.features for each in last))}
    torso = _torso(graph, original, used, state, embeddings)

    observation, action = original.observation, original.action
    leaves = [graph.tensor(original.inputs[name]) for name in original.observation_names]
    mask = next((x for x, leaf in zip(observation.paths, leaves) if leaf is found[0].mask), None)
    options = {"mask_key": mask, "normalize": False, **_reading(observation, used)}
    is_plain_choice = found[0].make_head is heads.Categorical and not action.specs[0].shape
    if original.has_values and is_plain_choice:
        critic = values.DiscreteActionValues(observation.nest, action.nest, torso, **options)
        (layer,) = (x for x in compat.held_layers(critic) if isinstance(x, keras.layers.Dense))
        layer.set_weights(last[0][1:])
        return QPolicy(critic), state
    made = [
        each.make_head(embedding=embeddings[dense.features] if len(embeddings) > 1 else None)
        for each, dense in zip(found, last, strict=True)
    ]
    policy = ActorPolicy(observation.nest, action.nest, torso, action.unflatten(made), **options)
    for head, each, dense in zip(made, found, last, strict=True):
        if hasattr(head, "dense"):
            head.dense.set_weights(dense[1:])
        if each.raw_scale is not None:
            head.raw_scale.assign(each.raw_scale)
    return policy, state


def _dense(graph: Graph, output: Output) -> _Dense:
    parts = [layers.affine(graph, each) for each in output.parameters]
    sizes = {features: len(kernel) for features, kernel, _ in parts}
    blocks = [
        [kernel if x is own else np.zeros((size, len(bias))) for own, kernel, bias in parts]
        for x, size in sizes.items()
    ]
    return _Dense(tuple(sizes), np.block(blocks), np.concatenate([bias for *_, bias in parts]))


def _reading(observation: Layout, used: Sequence[int]) -> dict[str, Any]:
    """The options with which our encoder hands the torso those leaves' own numbers, flattened."""
    leaves = {observation.paths[index]: observation.specs[index] for index in used}
    given, preprocessors = {}, {}
    for path, spec in leaves.items():
        if spec.kind == "box":
            given[path] = "numbers"
        if encodings.choose(spec, None, normalize=False) == "image":
            # Read as an image, in [-1, 1], it also gets a ConvNet in a learner's critic.
            low, high = float(spec.low.min()), float(spec.high.max())
            given[path], scaled = "image", keras.Input(spec.shape)
            pixels = keras.ops.round(scaled * ((high - low) / 2) + (high + low) / 2)
            preprocessors[path] = keras.Model(scaled, pixels)
    return {"observation_keys": list(leaves), "encodings": given, "preprocessors": preprocessors}


def _torso(
    graph: Graph,
    original: Original,
    used: Sequence[int],
    state: list[tuple[str, str]],
    embeddings: Mapping[tuple[tf.Tensor, ...], str],
) -> keras.Layer:
    names = [original.observation_names[index] for index in used]
    sizes = [original.observation.specs[index].size for index in used]
    flat = keras.Input((sum(sizes),))
    named = original.saver_names(state)(flat)
    places = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    given = {
        graph.tensor(original.inputs[x]): layers.take(named, at) for x, at in zip(names, places)
    }
    if not state:
        return _embedder(graph, flat, given, embeddings)
    cells, entering = _cells(graph, original, state)
    before = _embedder(graph, flat, given, {(entering,): ""})
    memory = keras.Input((cells[-1].units,))
    leaving, _ = graph.origin(graph.tensor(original.outputs[state[-2][1]]))
    after = _embedder(graph, memory, {leaving: keras.layers.Identity()(memory)}, embeddings)
    return networks.Recurrent(cell=cells, before=before, after=after)


def _embedder(
    graph: Graph,
    inputs: layers.Rows,
    given: Mapping[tf.Tensor, layers.Rows],
    embeddings: Mapping[tuple[tf.Tensor, ...], str],
) -> keras.Model:
    """The model that gives each embedding under its name, or a lone one without."""
    translate, made = layers.Translator(graph, given), {}
    for tensors, name in embeddings.items():
        parts = [translate(x, (graph.value(x).size // graph.rows,)) for x in tensors]
        made[name] = keras.ops.concatenate(parts, -1) if len(parts) > 1 else parts[0]
    return keras.Model(inputs, made if len(made) > 1 else tree.flatten(made)[0])


def _cells(
    graph: Graph, original: Original, state: list[tuple[str, str]]
) -> tuple[list[keras.Layer], tf.Tensor]:
    """The LSTM cells, and what enters the first. Each one's gates are `x @ W + h @ U + b`."""
    cells, entering = [], []
    for _, name in state[::2]:
        ancestors = graph.ancestors(graph.tensor(original.outputs[name]))
        gates = graph.in_order(ancestors, "Split")[-1:]
        if len(state) % 2 or not gates or len(gates[0].outputs) != 4:
            raise ValueError("its memory is not that of TF-Agents' LSTM networks")
        total, bias = gates[0].inputs[1].op.inputs
        (features, kernel), (_, recurrent) = (each.op.inputs for each in total.op.inputs)
        weights = list(map(graph.value, (kernel, recurrent, bias)))
        cell = keras.layers.LSTMCell(len(weights[1]))
        cells.append(layers.with_weights(cell, (None, len(weights[0])), *weights))
        entering.append(features)
    return cells, entering[0]
