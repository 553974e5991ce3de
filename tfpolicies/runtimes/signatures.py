"""Traces a policy into the functions of an export."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core import errors, graphs, substitution
from tfpolicies._core.layers import tf_variables
from tfpolicies._system import compat
from tfpolicies.distributions import Categorical, Distribution
from tfpolicies.distributions.conditional import Conditional
from tfpolicies.distributions.dependent import Dependent
from tfpolicies.distributions.explored import Explored
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.policies import probing
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes import marking
from tfpolicies.runtimes.interface import (
    GREEDY,
    LOG_PROB,
    PROBABILITIES,
    RESCORE,
    SAMPLE,
    Interface,
    Part,
    Row,
    chances_of,
)
from tfpolicies.runtimes.marking import Tensors
from tfpolicies.specs import Nest, Path, Spec

Body = Callable[[Tensors], Tensors]

_LARGEST_CONSTANT = 1024  # Each signature holds a copy.


def trace(policy: Policy, interface: Interface) -> dict[str, graphs.Concrete]:
    """A graph for each signature. Each calls `act` or `log_probs`, and so the pure methods."""

    def given(inputs: Tensors) -> tuple[Nest, dict[str, Any]]:
        memory = {}
        if interface.has_state:
            memory = {"state": _nest(interface.state, inputs), "first": inputs["first"]}
        return _nest(interface.observation, inputs), memory

    def greedy(inputs: Tensors) -> Tensors:
        observations, memory = given(inputs)
        step = policy.act(observations, **memory, deterministic=True)
        return {**_tensors(interface.action, step.action), **_tensors(interface.state, step.state)}

    def sample(inputs: Tensors) -> Tensors:
        observations, memory = given(inputs)
        step = policy.act(observations, **memory, seed=inputs["seed"])
        return {
            **_tensors(interface.action, step.action),
            "log_prob": _score(step.log_prob),
            **_tensors(interface.state, step.state),
            **_tensors(interface.info, step.info),
        }

    def log_prob(inputs: Tensors) -> Tensors:
        observations, memory = given(inputs)
        scores = policy.log_probs(observations, _nest(interface.action, inputs), **memory)
        # Scoring draws nothing, so the state moves on as it does in a greedy step.
        after = greedy(inputs) if interface.has_state else {}
        return {"log_prob": _score(scores), **{name: after[name] for name in interface.state.rows}}

    def greedy_log_prob(inputs: Tensors) -> Tensors:
        """With no info, only the greedy action's latent is known. Clients score that step so."""
        observations, memory = given(inputs)
        step = policy.act(observations, **memory, deterministic=True)
        for name, wanted in _tensors(interface.action, step.action).items():
            errors.require_rows(
                _is_near(inputs[name], wanted),
                f"{name}: only a greedy action has a log-prob without the latent that it was drawn "
                "under. Pass the info of its step, which the signature rescore takes.",
            )
        return {"log_prob": _score(step.log_prob), **_tensors(interface.state, step.state)}

    def rescore(inputs: Tensors) -> Tensors:
        observations, memory = given(inputs)
        action, info = _nest(interface.action, inputs), _nest(interface.info, inputs)
        scores = policy.log_probs(observations, action, **memory, info=info)
        return {"log_prob": _score(scores)}

    def probabilities(inputs: Tensors) -> Tensors:
        observations, memory = given(inputs)
        leaves = interface.action.by_name(policy.distribution(observations, **memory).leaves())
        rows = interface.signatures[PROBABILITIES].outputs
        found = {
            chances_of(name): leaves[name].probs_parameter() for name in interface.choices or ()
        }
        return {name: tf.ensure_shape(x, (None, *rows[name].shape)) for name, x in found.items()}

    bodies: dict[str, Body] = {GREEDY: greedy, SAMPLE: sample}
    bodies[LOG_PROB] = greedy_log_prob if policy.needs_info else log_prob
    bodies |= {RESCORE: rescore, PROBABILITIES: probabilities}
    bodies = {name: body for name, body in bodies.items() if name in interface.signatures}
    if interface.marks_bad_rows:
        bodies = {name: marking.marked(body, interface) for name, body in bodies.items()}
    fixed = constants(policy)
    return {
        name: _concrete(body, interface.signatures[name].inputs, fixed)
        for name, body in bodies.items()
    }


def choices(policy: Policy, interface: Interface) -> list[str]:
    """The action tensors whose probabilities follow from the observation and the state alone."""
    part = interface.action
    if "latent" in policy.info_spec or all(spec.is_continuous for spec in part.specs):
        return []
    example, paths = probing.example_distribution(policy), part.by_name(part.paths)
    dependent = {*policy.parent_paths, *_conditional_paths(example)}
    return [
        name
        for name, leaf in part.by_name(example.leaves()).items()
        if isinstance(leaf, Categorical) and paths[name] not in dependent
    ]


def _conditional_paths(distribution: Distribution) -> list[Path]:
    """The leaves that wait for others. A child's table can tie two leaves that have no parents."""
    if isinstance(distribution, Explored):
        distribution = distribution.base
    if not isinstance(distribution, Dependent):
        return []
    parts = tree.flatten_with_path(distribution.parts)
    return [path for path, part in parts if isinstance(part, Conditional)]


def constants(policy: Policy) -> list[tf.Variable]:
    """The variables whose values go into the graphs: the statistics of small leaves.

    Each leaf has several, and a variable takes far longer than a constant to trace, save and load.
    """
    layers = compat.all_layers(policy)
    small = [x for x in layers if isinstance(x, Normalizer) and x.size <= _LARGEST_CONSTANT]
    return tf_variables([weight for each in small for weight in each.weights])


def _concrete(body: Body, rows: dict[str, Row], fixed: list[tf.Variable]) -> graphs.Concrete:
    values = [variable.numpy() for variable in fixed]

    def signature(*tensors: tf.Tensor) -> Tensors:
        with substitution.reading(fixed, values):
            return body(_checked(dict(zip(rows, tensors))))

    return graphs.trace(
        signature,
        [tf.TensorSpec((None, *row.shape), row.dtype, name) for name, row in rows.items()],
    )


def _checked(inputs: Tensors) -> Tensors:
    """A server feeds whatever shape it is sent, and a wrong one could broadcast unnoticed."""
    shaped = {name: tf.ensure_shape(tensor, tensor.shape) for name, tensor in inputs.items()}
    leader, *others = shaped
    if not others:
        return shaped
    # All shapes end to end, from one operation for each dtype and not for each input.
    found: Tensors = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in shaped.values()):
        alike = {name: tensor for name, tensor in shaped.items() if tensor.dtype == dtype}
        found.update(zip(alike, tf.shape_n(list(alike.values()))))
    shapes = tf.concat([found[name] for name in shaped], 0)
    starts = np.cumsum([tensor.shape.rank for tensor in shaped.values()])[:-1]
    sizes = tf.gather(shapes, starts)
    are_equal = tf.equal(sizes, shapes[0])
    checks = [
        tf.raw_ops.Assert(
            condition=is_equal, data=[f"{name}: expected as many rows as {leader}, got", size]
        )
        for name, size, is_equal in zip(others, tf.unstack(sizes), tf.unstack(are_equal))
    ]
    with tf.control_dependencies([tf.group(checks)]):
        return dict(zip(shaped, tf.identity_n(list(shaped.values()))))


def _nest(part: Part, inputs: Tensors) -> Nest:
    def leaf(spec: Spec, tensor: tf.Tensor | None) -> tf.Tensor:
        if tensor is not None:
            return tensor
        batch_size = tf.shape(next(iter(inputs.values())))[0]
        return tf.zeros([batch_size, *spec.shape], spec.dtype)

    return part.gather(inputs, leaf)


def _tensors(part: Part, value: Nest) -> Tensors:
    return {
        name: tf.ensure_shape(tf.cast(leaf, row.dtype), (None, *row.shape))
        for (name, leaf), row in zip(part.by_name(part.flatten(value)).items(), part.rows.values())
    }


def _is_near(rows: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """bool `[N]`. Floats may differ as much as they do from one batch to another."""
    if rows.dtype.is_floating:
        same = tf.abs(rows - wanted) <= 1e-4 * (1 + tf.abs(wanted))
    else:
        same = tf.equal(rows, wanted)
    return tf.reduce_all(same, list(range(1, same.shape.rank)))


def _score(log_prob: tf.Tensor) -> tf.Tensor:
    dtype = tf.float64 if log_prob.dtype == tf.float64 else tf.float32
    return tf.ensure_shape(tf.cast(log_prob, dtype), (None,))
