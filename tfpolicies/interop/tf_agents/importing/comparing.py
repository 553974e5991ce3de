"""Compares an imported policy with the graph that it was made from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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

_ROWS = 256
_TOLERANCE = 1e-5
_NOISE = 0.5


def require_same(
    policy: Policy,
    graph: Graph,
    original: Original,
    found: Sequence[Output],
    state: Sequence[tuple[str, str]],
) -> None:
    """Raises unless the greedy actions, the draws, the log-probs and the next state agree."""
    inputs, leaves, next_state = _recorded(graph, original, found, state)
    observation = original.observation.unflatten(map(inputs.get, original.observation_names))
    before = tuple(inputs[name] for name, _ in state)
    first = inputs[original.step_type] == 0 if state else None
    with tf.device("CPU"):  # A GPU may round its products to three digits.
        ours = policy.distribution(observation, before, first=first).leaves()
        for name, leaf, theirs in zip(original.action.names, ours, leaves, strict=True):
            compare = _compare_choices if isinstance(leaf, Categorical) else _compare_numbers
            compare(leaf, theirs, name)
        if state:
            after = policy.act(observation, before, first=first, deterministic=True).state
            _require_close(np.hstack(after), np.hstack(next_state), "the next state")


def _recorded(
    graph: Graph, original: Original, found: Sequence[Output], state: Sequence[tuple[str, str]]
) -> Any:
    """Made-up inputs on which the original works, what it gives for each leaf, and its state."""
    leaves = []
    for name, each in zip(original.action_names, found, strict=True):
        wanted = {"greedy": graph.tensor(original.outputs[name])}
        for op in graph.in_order(graph.ancestors(wanted["greedy"]), "MatMul")[-1:]:
            wanted["features"] = op.inputs[0]
        if each.logits is not None:
            wanted["logits"] = each.logits
        elif not graph.draws.keys().isdisjoint(graph.ancestors(wanted["greedy"])):
            wanted["drawn"] = wanted["greedy"]
            scored = original.outputs.get(name.replace("action", LOG_PROB, 1))
            wanted |= {"log_prob": graph.tensor(scored)} if scored else {}
        leaves.append(wanted)
    next_state = [graph.tensor(original.outputs[name]) for _, name in state]

    random, batches = np.random.default_rng(1), []
    for _ in range(0, _ROWS, graph.rows):
        inputs = original.examples(graph.rows, random)
        feeds = {graph.tensor(original.inputs[name]): rows for name, rows in inputs.items()}
        outputs = graph.run((leaves, next_state), feeds)
        for leaf, given in zip(leaves, outputs[0], strict=True):
            given |= graph.run({"drawn": leaf["drawn"]}, feeds, _NOISE) if "drawn" in leaf else {}
        batches.append((inputs, *tree.map_structure(lambda x: x.reshape(graph.rows, -1), outputs)))
    recorded = tree.map_structure(lambda *parts: np.concatenate(parts), *batches)

    # Not every made-up row makes sense: a scale may overflow, or a mask may allow nothing.
    works = np.ones(len(recorded[1][0]["greedy"]), bool)
    for leaf in recorded[1]:
        works &= np.isfinite(leaf["greedy"] + leaf.get("drawn", 0)).all(1)
        works &= leaf["logits"].max(1) > MASKED if "logits" in leaf else True
    if not works.any():
        raise ValueError("its action is NaN for every observation that was tried")
    return tree.map_structure(lambda rows: rows[works], recorded)


def _compare_choices(ours: Categorical, theirs: dict[str, Array], name: str) -> None:
    log_probs = ours.logits_parameter().numpy()
    logits = theirs["logits"].reshape(log_probs.shape)
    is_legal = logits > MASKED
    size = np.abs(np.where(is_legal, logits, 0)).max(-1, keepdims=True)
    wanted = tf.nn.log_softmax(logits).numpy()
    legal = np.where(is_legal, log_probs, 0), np.where(is_legal, wanted, 0)
    _require_close(*legal, f"a log-prob of {name}", size)
    # Rounding may decide between two choices that are as good as each other.
    best = wanted.max(-1, keepdims=True)
    is_clear = (wanted >= best - 2 * _TOLERANCE * (1 + size)).sum(-1) == 1
    greedy = ours.mode().numpy()
    chosen = theirs["greedy"].reshape(greedy.shape)
    if np.any((greedy != chosen) & is_clear):
        raise ValueError(
            f"its {name} is not the choice with the largest logit, as happens where TF-Agents "
            f"counts from 0 and the spec starts elsewhere. The spec is {ours.spec}"
        )


def _compare_numbers(ours: Distribution, theirs: dict[str, Array], name: str) -> None:
    bounds, rows = bounds_of(ours.spec), len(theirs["greedy"])
    greedy = ours.mode().numpy().reshape(rows, -1)
    # float32 rounds a sum of large features by more than the tolerance, as for unscaled pixels.
    rounding = np.maximum(abs(theirs.get("features", greedy * 0)).max(1, keepdims=True) / 10, 1)
    unit = rounding * np.maximum(bounds.half_width, 1)
    if "drawn" not in theirs:
        _require_close(greedy, theirs["greedy"], f"the greedy {name}", unit)
        return
    drawn = ours.draw(tf.fill([rows, ours.noise_size], _NOISE)).value.numpy().reshape(rows, -1)
    for kind, action, slack in (("greedy", greedy, 1), ("drawn", drawn, 10)):
        wanted = np.clip(theirs[kind], bounds.low, bounds.high)  # PPO leaves that to its user.
        _require_close(action, wanted, f"the {kind} {name}", slack * unit)
    if "log_prob" in theirs:
        # Theirs are inexact near a bound, and for a scale that float32 hardly resolves.
        is_inside = np.minimum(greedy - bounds.low, bounds.high - greedy) > 0.1 * bounds.half_width
        is_resolved = drawn - greedy > 1e-3 * (bounds.half_width + abs(greedy))
        exact = (is_inside & is_resolved).all(1)
        scores = ours.log_prob(ours.mode()).numpy()[exact], theirs["log_prob"].sum(1)[exact]
        _require_close(*scores, f"a log-prob of {name}", ours.spec.size * rounding[exact, 0])


def _require_close(ours: Array, theirs: Array, subject: str, unit: Any = 1.0) -> None:
    """Within the tolerance, which is relative for numbers, or a `unit`, above 1."""
    is_close = np.abs(ours - theirs) <= _TOLERANCE * np.maximum(np.maximum(unit, 1), abs(theirs))
    if not is_close.all():
        wrong = f"{ours[~is_close][0]:.7g}, and not its own {theirs[~is_close][0]:.7g}"
        raise ValueError(f"rebuilt from its graph, it gives {subject} as {wrong}")
