"""The contract's checks on the live policy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest, Spec, TensorLike
from tfpolicies.step import Step
from tfpolicies.testing.contract.episode import (
    ROWS,
    Episode,
    act,
    expect,
    expect_close,
    expect_legal,
    expect_same_step,
    to_numpy,
)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs policies op by op, which for a few calls is also quicker than tracing."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def check_shapes(episode: Episode) -> None:
    """Batch ranks 0 to 2, with sizes that a wrong broadcast would confuse with the action's."""
    policy, interface = episode.policy, episode.interface
    sizes = {size for spec in interface.action.specs for size in spec.shape[-1:] if 1 < size < 99}
    batch_shapes = [(), (1,), *((size,) for size in sorted(sizes)), (2, min(sizes, default=3))]
    for batch_shape in batch_shapes:
        observations = episode.observations(batch_shape)
        with eagerly():
            step = policy.act(observations)
            distribution = policy.distribution(observations, info=step.info)
            scores = {
                "the step's log_prob": step.log_prob,
                "log_probs": policy.log_probs(observations, step.action, info=step.info),
                "the entropy": distribution.entropy(),
            }
        for name, score in scores.items():
            expect(
                tuple(score.shape) == batch_shape,
                f"{name} has shape {score.shape} for the batch shape {batch_shape}.",
            )
        for part in (interface.action, interface.state, interface.info):
            leaves = part.flatten(to_numpy(getattr(step, part.name)))
            for leaf, spec, name in zip(leaves, part.specs, part.names, strict=True):
                wanted = (*batch_shape, *spec.shape)
                expect(
                    (leaf.shape, leaf.dtype) == (wanted, spec.dtype),
                    f"{name} is {leaf.dtype} {leaf.shape}, expected {spec.dtype} {wanted}.",
                )


def check_space(episode: Episode) -> None:
    """Sampled and greedy actions are inside the space and legal, and the mode is the latter."""
    observations = episode.observations((256,))
    with eagerly():
        for options in ({"seed": 0}, {"seed": 0, "temperature": 10.0}, {"deterministic": True}):
            step = to_numpy(episode.policy.act(observations, **options))
            _expect_valid(episode, observations, step, f"With {options}")
        mode = episode.policy.distribution(observations).mode()
    layout = episode.interface.action
    for got, greedy, name in zip(layout.flatten(mode), layout.flatten(step.action), layout.names):
        expect_close(got, greedy, 1e-5, f"Unlike the greedy step's, the mode's {name}")


def check_seeds(episode: Episode) -> None:
    """A seed repeats, no seed does not, and a row's own seed makes it independent of others."""
    policy, moment = episode.policy, episode.moments[0]
    state, wanted = episode.states[0], episode.named(episode.steps[0])
    expect_same_step(episode.named(act(policy, moment, state)), wanted, "With the same seed")
    order = np.roll(np.arange(ROWS), 1)
    moved = moment._replace(observation=_take(moment.observation, order), seed=moment.seed[order])
    got = episode.named(act(policy, moved, state))
    expect_same_step(got, _take(wanted, order), "With the rows in another order")

    observations = episode.observations((256,))
    with eagerly():
        drawn = [policy.actions(observations, seed=seed) for seed in (7, 8, None, None)]
    if not _equal(drawn[0], drawn[1]):
        expect(not _equal(drawn[2], drawn[3]), "Two calls with no seed gave the same actions.")


def check_rescoring(episode: Episode) -> None:
    """With its `info`, every step scores as it did when it was drawn."""
    observations = _join([moment.observation for moment in episode.moments])
    first = _join([moment.first for moment in episode.moments])
    step, state = _join(episode.steps), _join(episode.states)
    given = {"first": first, "info": step.info}
    policy = episode.policy
    with eagerly():
        distribution = policy.distribution(observations, state, **given)
    for name, scores in {
        "log_probs": policy.log_probs(observations, step.action, state, **given),
        "the distribution's log_prob": distribution.log_prob(step.action),
    }.items():
        _expect_ratio_one(scores, step.log_prob, name)


def check_state(episode: Episode) -> None:
    """`unroll` equals single steps, with restarts and padding; `first` resets only its rows."""
    policy, layout = episode.policy, episode.interface.state
    observations = _join([moment.observation for moment in episode.moments])
    first = _join([moment.first for moment in episode.moments])
    step = _join(episode.steps)
    lengths = len(episode.steps) - np.arange(ROWS)
    valid = np.arange(len(episode.steps)) < lengths[:, None]
    distribution, last = policy.unroll(observations, first=first, info=step.info, valid=valid)
    scores = np.asarray(distribution.log_prob(step.action))
    _expect_ratio_one(scores[valid], step.log_prob[valid], "unroll")
    states = zip(layout.flatten(last), layout.flatten(step.state), layout.names, strict=True)
    for got, every, name in states:
        expect_close(got, every[np.arange(ROWS), lengths - 1], 1e-4, f"After unroll, {name}")

    def step_from(state: Nest, first: list[bool]) -> dict[str, np.ndarray]:
        return episode.named(act(policy, episode.moments[1]._replace(first=np.array(first)), state))

    used, others = episode.steps[-1].state, [False] * (ROWS - 1)
    mixed = step_from(used, [True, *others])
    fresh, carried = (step_from(state, [False, *others]) for state in (episode.states[0], used))
    expect_same_step(_take(mixed, 0), _take(fresh, 0), "In a row that is first")
    expect_same_step(_take(mixed, 1), _take(carried, 1), "In a row that is not first")


def check_saturation(episode: Episode) -> None:
    """Values and gradients stay finite with huge observations, and with huge biases."""
    ordinary = episode.observations((16,))

    def enlarge(spec: Spec, leaf: np.ndarray) -> np.ndarray:
        if not spec.is_continuous:
            return leaf
        return np.sign(leaf) * spec.dtype.type(min(1e30, float(np.finfo(spec.dtype).max)))

    huge = episode.interface.observation.map(enlarge, ordinary)
    huge = episode.interface.with_valid_bounds(huge)
    with eagerly():
        step = to_numpy(episode.policy.act(huge, seed=0))
        _expect_valid(episode, huge, step, "With huge observations")
        with _huge_biases(episode.policy):
            _expect_finite_gradients(episode, ordinary)


def _expect_finite_gradients(episode: Episode, observations: Nest) -> None:
    policy = episode.policy
    with tf.GradientTape(persistent=True) as tape:
        step = policy.act(observations, seed=0)
        stored = to_numpy(step)
        exact = policy.distribution(observations, info=stored.info)
        scores = {
            "the step's log_prob": step.log_prob,
            "the log_prob with info": exact.log_prob(stored.action),
            "the entropy": exact.entropy(),
        }
        if not policy.needs_info:
            scores["the log_prob without info"] = policy.log_probs(observations, stored.action)
    _expect_valid(episode, observations, stored, "At saturation")
    weights = policy.trainable_weights
    for name, score in scores.items():
        expect(np.isfinite(score), f"At saturation, {name} is not finite.")
        for weight, gradient in zip(weights, tape.gradient(score, weights), strict=True):
            expect(
                gradient is None or np.isfinite(tf.convert_to_tensor(gradient)),
                f"At saturation, the gradient of {name} for {weight.path} is not finite.",
            )


def shaken(policy: Policy) -> contextlib.AbstractContextManager[None]:
    """A context in which the trainable weights have moved, as training would move them."""
    random, weights = np.random.default_rng(0), policy.trainable_weights
    return _assigned(weights, [w.numpy() + random.normal(0, 0.05, w.shape) for w in weights])


def _huge_biases(policy: Policy) -> contextlib.AbstractContextManager[None]:
    biases = [weight for weight in policy.trainable_weights if len(weight.shape) == 1]
    random = np.random.default_rng(0)
    return _assigned(biases, [random.choice([-20.0, 20.0], bias.shape) for bias in biases])


@contextlib.contextmanager
def _assigned(weights: list[keras.Variable], values: list[np.ndarray]) -> Iterator[None]:
    before = [weight.numpy() for weight in weights]
    try:
        for weight, value in zip(weights, values, strict=True):
            weight.assign(value)
        yield
    finally:
        for weight, value in zip(weights, before, strict=True):
            weight.assign(value)


def _expect_valid(episode: Episode, observations: Nest, step: Step, subject: str) -> None:
    layout = episode.interface.action
    expect(np.isfinite(step.log_prob), f"{subject}, log_prob is not finite.")
    for leaf, name in zip(layout.flatten(step.action), layout.names, strict=True):
        expect(np.isfinite(leaf), f"{subject}, {name} is not finite.")
    for index in range(len(layout.specs)):
        expect_legal(episode, observations, step.action, index, subject)


def _expect_ratio_one(scores: TensorLike, drawn: np.ndarray, subject: str) -> None:
    # float32 cannot hold a large log-prob to 1e-4.
    gap = np.abs(np.asarray(scores) - drawn)
    expect(
        gap <= np.maximum(1e-4, 1e-6 * np.abs(drawn)),
        f"{subject} differs from the log_prob of the step by up to {gap.max():.3g}.",
    )


def _join(steps: list[Nest]) -> Nest:
    """`T` nests of `[B, ...]` as one of `[B, T, ...]`."""
    return tree.map_structure(lambda *leaves: np.stack(leaves, axis=1), *steps)


def _take(nest: Nest, rows: int | np.ndarray) -> Nest:
    return tree.map_structure(lambda leaf: leaf[rows], nest)


def _equal(first: Nest, second: Nest) -> bool:
    return all(map(np.array_equal, tree.flatten(first), tree.flatten(second)))
