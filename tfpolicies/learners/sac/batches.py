"""SAC's batches: drawn from its pool, and shown to its losses as flat rows."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from tfpolicies import distributions
from tfpolicies._core import training
from tfpolicies._core.partial import part_of
from tfpolicies._core.rows import rebatch, select_rows, shape_of
from tfpolicies.distributions import Distribution
from tfpolicies.learners.sac.embeddings import EmbeddedValue
from tfpolicies.learners.sac.settings import SACSettings
from tfpolicies.policies.policy import Policy
from tfpolicies.replay.hindsight import Hindsight
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Array, Nest
from tfpolicies.values.critics import ActionValue, Critic, states_after

# A row that the critics once had right must still come back.
_LEAST_ERROR = 1e-3


@dataclasses.dataclass(frozen=True)
class Sampler:
    """With `has_memory`, a batch holds sequences in place of transitions."""

    pool: ReplayPool
    settings: SACSettings
    hindsight: Hindsight | None
    has_memory: bool
    n_step: int

    @property
    def size(self) -> int:
        """The transitions or the sequences in a batch."""
        return max(self.settings.batch_size // self.length, 1)

    @property
    def length(self) -> int:
        """How many steps of each are learned from."""
        return self.settings.sequence_length if self.has_memory else 1

    def draw(
        self, batches: int, noise_size: int, random: np.random.Generator
    ) -> tuple[dict[str, Nest], Array | None]:
        """Batches end to end, and their rows' ids if they need priorities; padding has -1.

        The batches have the `observation`, `action`, `reward`, `discount` and `next_observation`,
        and the `noise` and `next_noise` for an action at each end of a step. Sequences add `valid`
        and each step's `share` in the losses, and priorities add its `importance`.
        """
        if type(self.pool) is ReplayPool or batches == 1:
            rows = self._from_pool(batches * self.size, random)
        else:  # A subclass may arrange each batch, as with a share of demonstrations.
            each = [self._from_pool(self.size, random) for _ in range(batches)]
            rows = tree.map_structure(lambda *leaves: np.concatenate(leaves), *each)
        batch = {name: rows[name] for name in ("observation", "action", "next_observation")}
        batch["reward"], ids = rows["reward"], None
        if self.has_memory:
            discount = self.settings.gamma * np.logical_not(rows["terminated"])
            batch["valid"], share = rows["valid"], rows["share"]
            totals = np.repeat(share.reshape(batches, -1).sum(axis=1), self.size)
            batch["share"] = np.float32(share * (self.settings.batch_size / totals[:, None]))
        else:
            discount = rows["discount"]
        batch["discount"] = discount.astype(np.float32, copy=False)
        if self.settings.priority_exponent:
            weights = rows["weight"].reshape(batches, -1) ** self.settings.importance_exponent
            weights = (weights / weights.mean(axis=1, keepdims=True)).ravel()
            batch["importance"] = np.broadcast_to(weights, discount.T.shape).T.copy()
            ids = rows["row_id"]
            if self.has_memory:
                ids = np.where(share > 0, ids, -1)[:, -self.length :]
        for name in ("noise", "next_noise"):
            batch[name] = random.standard_normal((*discount.shape, noise_size), np.float32)
        return batch, ids

    def as_batch(self, rows: dict[str, Nest]) -> Transitions:
        """One batch's tensors, as the losses read them."""
        if self.has_memory:
            return Sequences(rows, self.settings.burn_in, self.n_step)
        return Transitions(rows)

    def set_priorities(self, ids: Array, errors: Array) -> None:
        """Takes the ids that `draw` gave, and the critics' absolute error for each."""
        ids = ids.ravel()
        known = (ids >= 0) & np.isfinite(errors)  # `learn` reports a run that has diverged.
        sizes, threshold = errors[known].astype(np.float64), self.settings.huber_threshold
        sizes = np.maximum(sizes / threshold, 1.0) if threshold else sizes + _LEAST_ERROR
        self.pool.set_priorities(ids[known], sizes**self.settings.priority_exponent)

    def _from_pool(self, count: int, random: np.random.Generator) -> dict[str, Nest]:
        settings = self.settings
        options: dict[str, Any] = {
            "recency": settings.recency,
            "prioritized": bool(settings.priority_exponent),
            "hindsight": self.hindsight,
        }
        if self.has_memory:
            return self.pool.random_sequence_batch(
                count, self.length, random, burn_in=settings.burn_in, **options
            )
        return self.pool.random_n_step_batch(count, self.n_step, settings.gamma, random, **options)


class Twins(NamedTuple):
    """The two critics, and their states before each row, which are `()` without memory.

    With `are_judges` they run in inference mode, and add no losses of their own.
    """

    critics: Sequence[Any]
    states: Sequence[Nest] = ((), ())
    are_judges: bool = False

    def __call__(self, *inputs: Nest) -> list[tf.Tensor]:
        with training.inference() if self.are_judges else contextlib.nullcontext():
            if isinstance(self.critics[0], EmbeddedValue):
                return self.critics[0].values_of(self.critics, *inputs)
            pairs = zip(self.critics, self.states, strict=True)
            return [critic(*inputs, state or None) for critic, state in pairs]


class Transitions:
    """Steps that stand alone.

    Attributes:
        rows: The tensors `[N, ...]` that `Sampler.draw` lists.
        successor: The observations whose values the targets take.
    """

    def __init__(self, rows: dict[str, Nest]) -> None:
        self.rows = rows
        # A final observation is worth nothing, and its mask may allow no action.
        goes_on = rows["discount"] > 0
        self.successor = select_rows(goes_on, rows["next_observation"], rows["observation"])

    def distribution(self, policy: Policy) -> Distribution:
        return policy.distribution(part_of(self.rows["observation"], policy.observation_spec))

    def next_distribution(self, policy: Policy) -> Distribution:
        return policy.distribution(part_of(self.successor, policy.observation_spec))

    def before(self, critics: Sequence[Critic]) -> Twins:
        """The critics, ready to value each row's observation."""
        return Twins(critics)

    def after(self, critics: Sequence[Critic]) -> Twins:
        """The critics, ready to value each row's successor."""
        return Twins(critics)

    def returns(self, next_values: tf.Tensor) -> tf.Tensor:
        """Each row's rewards, and the discounted value of what follows them."""
        return self.rows["reward"] + self.rows["discount"] * next_values


class Sequences(Transitions):
    """Sequences `[B, burn_in + T]`, whose last `T` steps are the rows.

    Memories start from zeros and run over the burn-in, into which no gradient flows (Kapturowski
    et al., 2019). Padding after an episode's end follows all that counts, so it needs no mask.
    """

    def __init__(self, steps: dict[str, Nest], burn_in: int, n_step: int) -> None:
        self._steps, self._burn_in, self._n_step = steps, burn_in, n_step
        self._learned = _during(steps, slice(self._burn_in, None))
        self._shape = shape_of(self._learned["valid"])
        self._size = self._shape[0] * self._shape[1]
        super().__init__(self._flat(self._learned))

    def distribution(self, policy: Policy) -> Distribution:
        if not policy.has_memory:
            return super().distribution(policy)
        return self._unroll(policy, self._burn_in, self._learned["observation"])

    def next_distribution(self, policy: Policy) -> Distribution:
        if not policy.has_memory:
            return super().next_distribution(policy)
        successors = rebatch(self.successor, 1, self._shape)
        return self._unroll(policy, self._burn_in + 1, successors)

    def before(self, critics: Sequence[Critic]) -> Twins:
        def states(critic: Critic) -> Nest:
            start = critic.initial_state(self._shape[0])
            if self._burn_in:
                warmed = _states(critic, _during(self._steps, slice(self._burn_in)))
                start = tree.map_structure(lambda leaf: tf.stop_gradient(leaf[:, -1]), warmed)
            return tree.map_structure(
                lambda first, later: tf.concat([first[:, None], later[:, :-1]], axis=1),
                start,
                _states(critic, self._learned, start),
            )

        return self._in_states(critics, states)

    def after(self, critics: Sequence[Critic]) -> Twins:
        learned = slice(self._burn_in, None)
        return self._in_states(critics, lambda q: _during(_states(q, self._steps), learned))

    def returns(self, next_values: tf.Tensor) -> tf.Tensor:
        """A sum of `n_step` rewards stops early at the sequence's end."""
        reward, discount, valid = (self._learned[name] for name in ("reward", "discount", "valid"))
        values = tf.reshape(next_values, self._shape)
        returns = reward + discount * values
        for _ in range(min(self._n_step, self._shape[1]) - 1):
            following = tf.where(valid[:, 1:], returns[:, 1:], values[:, :-1])
            returns = reward + discount * tf.concat([following, values[:, -1:]], axis=1)
        return self._flat(returns)

    def _unroll(self, policy: Policy, warm_steps: int, observations: Nest) -> Distribution:
        state, observations = None, part_of(observations, policy.observation_spec)
        if warm_steps:
            earlier = _during(self._steps, slice(warm_steps))
            seen = part_of(earlier["observation"], policy.observation_spec)
            with training.inference():
                _, state = policy.unroll(seen, valid=earlier["valid"])
            state = tree.map_structure(tf.stop_gradient, state)
        return distributions.reshape(policy.unroll(observations, state)[0], [self._size])

    def _in_states(self, critics: Sequence[Critic], states: Callable[[Critic], Nest]) -> Twins:
        return Twins(critics, [self._flat(states(q)) if q.state_spec else () for q in critics])

    def _flat(self, nest: Nest) -> Nest:
        return rebatch(nest, 2, [self._size])


def _during(nest: Nest, time: slice) -> Nest:
    return tree.map_structure(lambda leaf: leaf[:, time], nest)


def _states(critic: Critic, steps: dict[str, Nest], state: Nest = None) -> Nest:
    """A critic remembers the actions that were taken, whichever it is then asked about."""
    action = steps["action"] if isinstance(critic, ActionValue) else None
    return states_after(critic, steps["observation"], action, state, steps["valid"])
