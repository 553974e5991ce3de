"""Works out, from how a graph draws an action, which of our heads draws it alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfpolicies import heads
from tfpolicies._core import choices
from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.interop.tf_agents.importing.graph import Graph
from tfpolicies.specs import Array, Spec

# With these options, the scale of our Gaussian is the plain softplus that TF-Agents uses.
_SOFTPLUS: dict[str, Any] = {"init_scale": math.log(2), "min_scale": 1e-12}
_NO_LIMIT = 80.0  # Of a log-scale; float32 ends near 88.
MASKED = -1e8  # A logit this low stands for a choice that is not allowed.
_BELOW_ONE = 1 - 2**-24


class Output(NamedTuple):
    """One leaf of the action.

    Attributes:
        make_head: Makes ours, from the options of any `Head`.
        parameters: What its dense layer must give, side by side.
        raw_scale: Its weight of that name, if it has one.
        mask: The observation's leaf that masks it, if any.
        logits: For a discrete leaf, the original's, after any mask.
    """

    make_head: Callable[..., heads.Head]
    parameters: list[tf.Tensor]
    raw_scale: Array | None = None
    mask: tf.Tensor | None = None
    logits: tf.Tensor | None = None


def read(graph: Graph, action: tf.Tensor, spec: Spec, is_alone: bool) -> Output:
    """`is_alone` says that the action has no other leaves."""
    with graph.graph.as_default():  # A head may need a parameter that the original never computes.
        if not spec.is_continuous:
            return _discrete(graph, action, spec, is_alone)
        for op in graph.in_order(graph.ancestors(action), "Fill"):
            if "Normal" in graph.draws.get(op, ""):
                return _drawn(graph, action, spec, op)
        return _greedy(graph, action, spec)


def _discrete(graph: Graph, action: tf.Tensor, spec: Spec, is_alone: bool) -> Output:
    found = graph.in_order(graph.ancestors(action), "ArgMax")
    found = [op for op in found if graph.is_learned(op.inputs[0])]
    if (
        not found
        or graph.value(found[-1].inputs[0]).size != graph.rows * choices.counts(spec).sum()
    ):
        raise ValueError(f"no network gives a logit or a value for each choice of {spec}")
    logits = found[-1].inputs[0]
    if np.any(spec.low) and (merged := _clipped(graph, action, spec, found[-1])) is not None:
        return Output(partial(heads.Categorical, inputs="logits"), [merged], logits=merged)
    op = graph.origin(logits)[0].op
    is_masked = op.type in ("Select", "SelectV2") and not graph.varies(op.inputs[2])
    if not (is_masked and np.all(graph.value(op.inputs[2]) <= MASKED)):
        return Output(heads.Categorical, [logits], logits=logits)
    legal, plain = op.inputs[:2]
    mask, places = graph.origin(legal)
    if mask.op.type == "Cast":
        mask, places = graph.origin(mask.op.inputs[0])
    is_whole = np.array_equal(places, np.arange(graph.value(mask).size // graph.rows))
    if mask.op.type == "Placeholder" and is_whole and is_alone:
        return Output(heads.Categorical, [plain], mask=mask, logits=logits)
    # A splitter computes the mask from the observation, and so does our torso.
    masked = tf.where(legal, plain, 10 * MASKED)
    return Output(partial(heads.Categorical, inputs="logits"), [masked], logits=logits)


def _clipped(graph: Graph, action: tf.Tensor, spec: Spec, argmax: tf.Operation) -> tf.Tensor | None:
    """The logit of each value of the spec, if those are not simply the choices in order.

    TF-Agents' actors count from 0 wherever the spec starts, and their policies then clip. So
    several choices give one bound, whose logit is their largest, and some values never come.
    """
    (choice,), count = argmax.outputs, int(choices.counts(spec).max())
    fed = ({choice: np.full_like(graph.value(choice), index)} for index in range(count))
    played = np.stack([graph.run(action, each)[0].ravel() for each in fed], -1)
    values = np.reshape(spec.low, (-1, 1)) + np.arange(count)
    if np.all(played == values):
        return None
    if argmax in graph.draws:
        raise ValueError(
            f"it counts from 0 where {spec} starts elsewhere, so its log-probs are not those of "
            "its actions. Save its GreedyPolicy with PolicySaver, and load that"
        )
    penalty = np.where(played[:, None] == values[..., None], 0, 10 * MASKED).astype(np.float32)
    logits = tf.reshape(argmax.inputs[0], [graph.rows, spec.size, 1, count])
    return tf.reduce_max(logits + penalty, -1)


def _drawn(graph: Graph, action: tf.Tensor, spec: Spec, noise: tf.Operation) -> Output:
    """The first factor that the noise meets is the scale, and the first term is the mean."""

    def met(*types: str) -> list[tf.Operation]:
        ops = graph.in_order(graph.ancestors(action), *types)
        return [op for op in ops if noise in graph.ancestors(op.outputs[0])]

    def operands(kind: str) -> list[tf.Tensor]:
        return [x for op in met(kind) for x in op.inputs if noise not in graph.ancestors(x)]

    means = list(filter(graph.varies, operands("AddV2")))
    if not means:
        raise ValueError("its action is not drawn from a normal distribution around an output")
    # TFP's standard normal has a factor of its own, which is 1.
    scales = [x for x in operands("Mul") if graph.is_learned(x) or np.any(graph.value(x) != 1)]
    scale = scales[0] if scales else tf.constant(1.0)
    return _gaussian(graph, means[0], scale, bool(met("Tanh")), spec)


def _greedy(graph: Graph, action: tf.Tensor, spec: Spec) -> Output:
    """A greedy policy still computes any scale, after its last dense layer and before squashing."""
    ancestors, greedy = graph.ancestors(action), _unclipped(graph, action, spec)
    tanhs = graph.in_order(ancestors, "Tanh")
    order = graph.in_order(graph.graph.get_operations(), "MatMul", "Tanh", "Exp", "Softplus")
    last = max(map(order.index, graph.in_order(ancestors, "MatMul")), default=len(order))
    for place, op in enumerate(order[last:], last):
        scale = op.outputs[0]
        is_unused = op.type in ("Exp", "Softplus") and op not in ancestors
        if is_unused and graph.value(scale).size in (spec.size, graph.rows * spec.size):
            squash = bool(tanhs) and order.index(tanhs[-1]) > place
            return _gaussian(graph, tanhs[-1].inputs[0] if squash else greedy, scale, squash, spec)
    return Output(heads.Deterministic, [_unsquashed(graph, greedy, spec, tanhs)])


def _gaussian(graph: Graph, loc: tf.Tensor, scale: tf.Tensor, squash: bool, spec: Spec) -> Output:
    if not graph.varies(scale):
        fixed = np.resize(graph.value(scale), spec.size).astype(np.float64)
        head = partial(heads.Gaussian, scale="global", squash=squash, **_SOFTPLUS)
        return Output(head, [loc], raw_scale=fixed + np.log(-np.expm1(-fixed)))
    op = graph.origin(scale)[0].op
    if op.type == "Softplus":
        return Output(partial(heads.Gaussian, squash=squash, **_SOFTPLUS), [loc, op.inputs[0]])
    if squash:
        log_scale = op.inputs[0] if op.type == "Exp" else tf.math.log(scale)
        return Output(partial(heads.LogScaleGaussian, max_log_scale=_NO_LIMIT), [loc, log_scale])
    half = tf.tanh(scale / 2)  # The inverse of softplus, in a form that small scales survive.
    raw = scale + tf.math.log(2 * half / (1 + half))
    return Output(partial(heads.Gaussian, squash=False, **_SOFTPLUS), [loc, raw])


def _unclipped(graph: Graph, action: tf.Tensor, spec: Spec) -> tf.Tensor:
    """Before TF-Agents clips it to the spec, which our heads do themselves."""
    for kind, bound in (("Maximum", spec.low), ("Minimum", spec.high)):
        op = graph.origin(action)[0].op
        if op.type == kind and np.all(graph.value(op.inputs[1]) == bound):
            action = op.inputs[0]
    return action


def _unsquashed(
    graph: Graph, action: tf.Tensor, spec: Spec, tanhs: list[tf.Operation]
) -> tf.Tensor:
    """What our deterministic head must squash, to give that action."""
    bounds = bounds_of(spec)
    if not bounds.is_bounded:
        return action
    unit = (tf.reshape(action, [graph.rows, -1]) - bounds.middle) / bounds.half_width
    for op in tanhs[-1:]:
        theirs, wanted = graph.value(op.outputs[0]).ravel(), graph.value(unit).ravel()
        if theirs.size == wanted.size and np.allclose(theirs, wanted, atol=1e-5):
            return op.inputs[0]
    unit = tf.clip_by_value(unit, -_BELOW_ONE, _BELOW_ONE)
    return 0.5 * (tf.math.log1p(unit) - tf.math.log1p(-unit))
