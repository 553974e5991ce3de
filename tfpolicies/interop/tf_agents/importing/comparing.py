"""Compares an imported policy with the graph that it was made from.

Two float32 sums in different orders may differ by more than the tolerance, as for raw pixels. So
a row may also differ by as much as the original itself moves when its kernels' last digits change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tree

from tfpolicies.bijectors.bounds import bounds_of
from tfpolicies.distributions import Categorical, Distribution
from tfpolicies.interop.tf_agents.importing.graph import Graph
from tfpolicies.interop.tf_agents.importing.original import LOG_PROB, Original
from tfpolicies.interop.tf_agents.importing.outputs import MASKED, Output
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Array

Arrays: TypeAlias = dict[str, Array]

ROWS = 256
_TOLERANCE = 1e-5
_NOISE = 0.5
_STEPS = 4 * np.finfo(np.float32).eps  # A few of float32's, relative to a number.
_SHAKE = 2e-6  # About what a long sum loses to rounding, relative to its terms.
_SHAKES = 10  # With few, all of one row's might happen to be small.


def require_same(
    policy: Policy,
    graph: Graph,
    original: Original,
    found: Sequence[Output],
    state: Sequence[tuple[str, str]],
) -> None:
    """Raises unless the greedy actions, the draws, the log-probs and the next state agree."""
    inputs, (leaves, next_state), (slacks, state_slack) = _recorded(graph, original, found, state)
    observation = original.observation.unflatten(map(inputs.get, original.observation_names))
    before = tuple(inputs[name] for name, _ in state)
    first = inputs[original.step_type] == 0 if state else None
    with tf.device("CPU"):  # A GPU may round its products to three digits.
        ours = policy.distribution(observation, before, first=first).leaves()
        for leaf, theirs, slack, name in zip(ours, leaves, slacks, original.action.names):
            compare = _compare_choices if isinstance(leaf, Categorical) else _compare_numbers
            compare(leaf, theirs, slack, name)
        if state:
            after = policy.act(observation, before, first=first, deterministic=True).state
            for each in zip(after, next_state, state_slack, strict=True):
                _require_close(*each, "the next state")


def _recorded(
    graph: Graph, original: Original, found: Sequence[Output], state: Sequence[tuple[str, str]]
) -> Any:
    """Made-up inputs on which the original works, its outputs, and each row's slack in those."""
    leaves = []
    for name, each in zip(original.action_names, found, strict=True):
        wanted = {"greedy": graph.tensor(original.outputs[name])}
        ops = graph.in_order(graph.ancestors(wanted["greedy"]), "MatMul", "Sigmoid", "Tanh")
        if ops and ops[-1].type != "MatMul":
            wanted["squashed"] = ops[-1].outputs[0]
        if each.logits is not None:
            wanted["logits"] = each.logits
        elif graph.draws_of(wanted["greedy"]):
            wanted["drawn"] = wanted["greedy"]
            scored = original.outputs.get(name.replace("action", LOG_PROB, 1))
            wanted |= {"log_prob": graph.tensor(scored)} if scored else {}
        leaves.append(wanted)
    next_state = [graph.tensor(original.outputs[name]) for _, name in state]

    random = np.random.default_rng(1)
    batches = [original.examples(graph.rows, random) for _ in range(0, ROWS, graph.rows)]

    def run(inputs: Arrays, kernels: Mapping[tf.Tensor, Array]) -> Any:
        feeds = {graph.tensor(original.inputs[name]): rows for name, rows in inputs.items()}
        outputs = graph.run((leaves, next_state), {**feeds, **kernels})
        for leaf, given in zip(leaves, outputs[0], strict=True):
            if "drawn" in leaf:
                given["drawn"] = graph.run(leaf["drawn"], {**feeds, **kernels}, _NOISE)
        return tree.map_structure(lambda x: x.reshape(graph.rows, -1), outputs)

    def run_all(shake: float) -> Any:
        kernels = {x: y * random.normal(1, shake, y.shape) for x, y in graph.kernels.items()}
        kernels = {x: y.astype(x.dtype.as_numpy_dtype) for x, y in kernels.items()}
        return _joined([run(inputs, kernels) for inputs in batches])

    outputs = run_all(0.0)
    slacks = tree.map_structure(_furthest, outputs, *(run_all(_SHAKE) for _ in range(_SHAKES)))
    recorded = _joined(batches), outputs, slacks

    # Not every made-up row makes sense: a scale may overflow, or a mask may allow nothing.
    works = np.ones(len(recorded[0][original.step_type]), bool)
    for leaf in recorded[1][0]:
        works &= np.isfinite(leaf["greedy"] + leaf.get("drawn", 0)).all(1)
        works &= leaf["logits"].max(1) > MASKED if "logits" in leaf else True
    if not works.any():
        raise ValueError("its action is NaN for every observation that was tried")
    return tree.map_structure(lambda rows: rows[works], recorded)


def _joined(batches: Sequence[Any]) -> Any:
    return tree.map_structure(lambda *parts: np.concatenate(parts), *batches)


def _furthest(rows: Array, *moved: Array) -> Array:
    """How far any number of each row has moved, `[N, 1]`."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(abs(np.array(moved) - rows), posinf=0).max((0, 2))[:, None]


def _compare_choices(ours: Categorical, theirs: Arrays, slacks: Arrays, name: str) -> None:
    log_probs = ours.logits_parameter().numpy()
    logits = theirs["logits"].reshape(log_probs.shape)
    is_legal = logits > MASKED
    # A log-prob is a difference of two logits.
    size = np.abs(np.where(is_legal, logits, 0)).max(-1, keepdims=True)
    slack = 2 * (slacks["logits"].reshape(-1, *[1] * (logits.ndim - 1)) + _STEPS * size)
    wanted = tf.nn.log_softmax(logits).numpy()
    legal = np.where(is_legal, log_probs, 0), np.where(is_legal, wanted, 0)
    _require_close(*legal, slack, f"a log-prob of {name}")
    # Rounding may decide between two choices that are as good as each other.
    best = wanted.max(-1, keepdims=True)
    is_clear = (wanted >= best - 2 * np.maximum(_TOLERANCE, slack)).sum(-1) == 1
    greedy = ours.mode().numpy()
    if np.any((greedy != theirs["greedy"].reshape(greedy.shape)) & is_clear):
        raise ValueError(f"its {name} is not the choice of {ours.spec} with the largest logit")


def _compare_numbers(ours: Distribution, theirs: Arrays, slacks: Arrays, name: str) -> None:
    bounds, rows = bounds_of(ours.spec), len(theirs["greedy"])
    greedy = ours.mode().numpy().reshape(rows, -1)
    # Wide bounds magnify the steps of a tanh.
    steps = _STEPS * bounds.half_width if "squashed" in theirs else 0
    if "drawn" not in theirs:
        _require_close(greedy, theirs["greedy"], slacks["greedy"] + steps, f"the greedy {name}")
        return
    drawn = ours.draw(tf.fill([rows, ours.noise_size], _NOISE)).value.numpy().reshape(rows, -1)
    for kind, action in (("greedy", greedy), ("drawn", drawn)):
        wanted = np.clip(theirs[kind], bounds.low, bounds.high)  # PPO leaves that to its user.
        _require_close(action, wanted, slacks[kind] + steps, f"the {kind} {name}")
    if "log_prob" in theirs:
        # Theirs are inexact near a bound, and for a scale that float32 hardly resolves.
        is_inside = np.minimum(greedy - bounds.low, bounds.high - greedy) > 0.1 * bounds.half_width
        is_resolved = drawn - greedy > 1e-3 * (bounds.half_width + abs(greedy))
        exact = (is_inside & is_resolved).all(1)
        scores = ours.log_prob(ours.mode()).numpy()[exact], theirs["log_prob"].sum(1)[exact]
        slack = ours.spec.size * (slacks["log_prob"][exact, 0] + 4 * _STEPS)
        _require_close(*scores, slack, f"a log-prob of {name}")


def _require_close(ours: Any, theirs: Array, slack: Array, subject: str) -> None:
    """Within the tolerance or, where float32 cannot hold that, the slack."""
    ours = np.asarray(ours)
    is_close = np.abs(ours - theirs) <= np.maximum(_TOLERANCE, slack + _STEPS * abs(theirs))
    if not is_close.all():
        wrong = f"{ours[~is_close][0]:.7g}, and not its own {theirs[~is_close][0]:.7g}"
        raise ValueError(f"rebuilt from its graph, it gives {subject} as {wrong}")
