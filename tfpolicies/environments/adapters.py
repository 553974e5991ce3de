"""One way to step a single environment, a vector one, a list of either, or worker processes.

Each resets finished episodes itself and reports every step's true successor. Each also
keeps the seed and the actions that led to its present state. A checkpoint stores those
and replays them, which restores an environment without pickling it.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np

from tfpolicies._core.layout import Layout, as_array
from tfpolicies._system import notices
from tfpolicies.environments import gym_api, infos, same_step
from tfpolicies.environments.processes import Processes, Worker
from tfpolicies.environments.py_environment import as_gymnasium
from tfpolicies.environments.statistics import Statistics
from tfpolicies.specs import Nest, Space, Spec

AnyEnv: TypeAlias = "gym_api.Env | gymnasium.vector.VectorEnv"
Environments: TypeAlias = "AnyEnv | Sequence[AnyEnv] | Processes"

# Longer histories would take too long to replay; their episodes restart on resume.
_LONGEST_REPLAY = 20_000


class Outcome(NamedTuple):
    """What one step led to. `valid` is false for a step that only reset its environment."""

    next_observation: Nest
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any


def stack(layout: Layout, values: Sequence[Nest]) -> Nest:
    """Nests of arrays as one nest with a new first axis, in the specs' dtypes."""
    if isinstance(layout.nest, Spec):
        return as_array(values, layout.nest, layout.name)
    columns = zip(*map(layout.flatten, values), strict=True)
    return layout.unflatten(map(as_array, columns, layout.specs, layout.names))


class Single:
    """One environment, whose values have no batch axis. Each episode has a seed of its own.

    Attributes:
        observation: What to act on next.
        first: Whether it starts an episode.
    """

    batch_shape: tuple[int, ...] = ()
    observation: Nest
    first: Any

    def __init__(self, env: Any, observation_space: Space, action_space: Space) -> None:
        self.observations = Layout(observation_space, "observation")
        self.actions = Layout(action_space, "action")
        self._env, space = env, self.observations.nest
        # An observation of this shape and dtype needs no closer look.
        self._usual = (space.shape, space.dtype) if isinstance(space, Spec) else None
        self._statistics = Statistics(env)
        self._endings: list[infos.Numbers] = []
        # Each action, with a checksum of the observation that it answered, and its reward. They
        # lie end to end, since so many tuples would keep the garbage collector busy.
        self._history: list[Any] | None = []

    def reset(self, seed: int) -> None:
        self._begin_history(seed)
        self.observation = self._observe(gym_api.reset(self._env, seed)[0], "reset")
        self.first = True

    def step(self, action: Nest) -> Outcome:
        return Outcome(*self.play(action, gym_api.plain_action(self.actions, action)), True)

    def play(self, action: Nest, given: Nest) -> tuple[Nest, Any, Any, Any]:
        """The first four fields of `step`. `given` is the environment's own copy of the action."""
        observation, reward, terminated, truncated, info = gym_api.step(self._env, given)
        self._remember(action, reward)
        self.observation = successor = self._observe(observation, "step")
        self.first = False
        if terminated or truncated:
            self._endings.append(infos.numbers(info))
            # A full-period congruential step: no two episodes share a seed.
            self.reset((1103515245 * self._seed + 12345) % 2**31)
        return successor, reward, terminated, truncated

    def take_endings(self) -> list[infos.Numbers]:
        """The numbers in the last `info` of each episode that ended since the last call."""
        endings, self._endings = self._endings, []
        return endings

    def history(self) -> dict[str, Any] | None:
        """What `replay` needs to get here again, if that is short enough."""
        if self._history is None:
            return None
        actions, checksums, rewards = (self._history[start::3] for start in range(3))
        return {
            "seed": self._seed,
            "actions": self.actions.flatten(stack(self.actions, actions)) if actions else [],
            "checksums": [*checksums, self._checksum()],
            "rewards": np.array(rewards, np.float64),
            "statistics": self._first_statistics,
        }

    def replay(self, history: Any) -> bool:
        """Stops at the first observation that differs: the next action might be illegal."""
        if not isinstance(history, dict):
            return False
        for steps, spec in zip(history["actions"], self.actions.specs):
            if np.shape(steps)[1:] != (*self.batch_shape, *spec.shape):  # A vector of one, or not.
                return False
        self._statistics.write(history.get("statistics", []))
        self.reset(history["seed"])
        rewards = []
        for leaves, checksum in zip(zip(*history["actions"]), history["checksums"]):
            if self._checksum() != checksum:
                return False
            rewards.append(self.step(self.actions.unflatten(leaves)).reward)
        if self._checksum() != history["checksums"][-1]:
            return False
        if not np.array_equal(rewards, history.get("rewards", rewards)):
            notices.warn_once(
                "The environment gives other rewards than it did before the checkpoint, for the "
                "same steps. If it or a wrapper keeps state from one episode to the next, such "
                "as a running scale, that state was not restored."
            )
        return True

    def _begin_history(self, seed: int) -> None:
        self._seed, self._history = seed, []
        self._first_statistics = self._statistics.read()

    def _checksum(self) -> int:
        if isinstance(self.observation, np.ndarray):
            return zlib.crc32(self.observation.tobytes())
        leaves = self.observations.flatten(self.observation)
        return zlib.crc32(b"".join([leaf.tobytes() for leaf in leaves]))

    def _remember(self, action: Nest, reward: Any) -> None:
        if self._history is not None:
            self._history += action, self._checksum(), reward
            if len(self._history) > 3 * _LONGEST_REPLAY:
                self._history = None

    def _observe(self, observation: Nest, method: str) -> Nest:
        if (
            type(observation) is np.ndarray
            and (observation.shape, observation.dtype) == self._usual
        ):
            return observation.copy()
        return gym_api.read_observation(self.observations, observation, method, self.batch_shape)


class Vector(Single):
    """A Gymnasium vector environment, in any autoreset mode."""

    def __init__(self, env: gymnasium.vector.VectorEnv) -> None:
        super().__init__(env, env.single_observation_space, env.single_action_space)
        self.batch_shape, self._usual = (env.num_envs,), None
        modes = gymnasium.vector.AutoresetMode
        # Before Gymnasium 1.3, vector environments of one kind share their metadata.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = modes(mode or modes.NEXT_STEP)
        is_same_step = self._mode is modes.SAME_STEP
        self._guard = same_step.Guard(env, self.observations) if is_same_step else None

    def reset(self, seed: int) -> None:
        self._begin_history(seed)
        self.observation = self._reset(seed=seed)
        self.first = np.ones(self.batch_shape, bool)
        self._resetting = np.zeros(self.batch_shape, bool)

    def step(self, action: Nest) -> Outcome:
        modes = gymnasium.vector.AutoresetMode
        step = gym_api.vector_step if self._guard is None else self._guard.step
        result = step(self._env, gym_api.plain_action(self.actions, action))
        observed, reward, terminated, truncated, info = result
        self._remember(action, reward)
        successor = observed = self._observe(observed, "step")
        ended, valid = np.logical_or(terminated, truncated), ~self._resetting
        self._info, self._ended = info, ended
        self.first = ended
        # An agent that has left a game keeps its flag set until all restart. It ends only once.
        terminated, truncated = terminated * valid, truncated * valid
        self._endings += map(self.numbers, np.flatnonzero(ended & valid).tolist())
        if self._mode is modes.NEXT_STEP:
            self.first, self._resetting = self._resetting, ended
            if ended.any():  # The next action is ignored. A final observation may allow none.
                observed = _with_rows(
                    self.observations, observed, ended, self._rows(self.observation, ended)
                )
        elif ended.any() and self._guard is not None:
            final = self._final_observations(info, ended)
            before, after = (self._rows(each, ended) for each in (self.observation, observed))
            self._guard.check(before, final, after)
            successor = _with_rows(self.observations, observed, ended, final)
        elif ended.any():
            observed = self._reset(options={"reset_mask": ended.copy()})
        self.observation = observed
        return Outcome(successor, reward, terminated, truncated, valid)

    def numbers(self, index: int) -> infos.Numbers:
        """Those in the `info` of one member's latest step."""
        was_reset = self._guard is not None and bool(self._ended[index])
        return infos.vector_numbers(self._info, index, was_reset)

    def _final_observations(self, info: Any, ended: np.ndarray) -> Nest:
        if (batch := same_step.final_batch(info, self.observations.nest)) is not None:
            return self._rows(self._observe(batch, "step's info['final_obs']"), ended)
        return stack(self.observations, same_step.final_observations(info, ended))

    def _reset(self, **arguments: Any) -> Nest:
        result = self._env.reset(**arguments)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            got = type(result).__name__
            raise ValueError(f"env.reset: expected it to return (observations, infos), got {got}.")
        return self._observe(result[0], "reset")

    def _rows(self, observation: Nest, chosen: np.ndarray) -> Nest:
        return self.observations.map(lambda _, leaf: leaf[chosen], observation)


class Several:
    """Single environments, stepped in turn in this process."""

    observation: Nest
    first: np.ndarray

    def __init__(self, members: Sequence[Single]) -> None:
        self._members, self.batch_shape = members, (len(members),)
        self.observations, self.actions = members[0].observations, members[0].actions

    def reset(self, seed: int) -> None:
        seeds = np.random.default_rng(seed).integers(2**31, size=len(self._members)).tolist()
        self._each(type(self._members[0]).reset, seeds if len(seeds) > 1 else [seed])
        self._look()

    def step(self, action: Nest) -> Outcome:
        given = gym_api.plain_actions(self.actions, action)
        results = self._each(Single.play, gym_api.split(self.actions, action), given)
        successors, reward, terminated, truncated = zip(*results, strict=True)
        self.observation = successor = stack(self.observations, successors)
        self.first = np.logical_or(terminated, truncated)
        if ended := [self._members[i].observation for i in self.first.nonzero()[0].tolist()]:
            starts = stack(self.observations, ended)
            self.observation = _with_rows(self.observations, successor, self.first, starts)
        return Outcome(successor, reward, terminated, truncated, np.ones(self.batch_shape, bool))

    def take_endings(self) -> list[infos.Numbers]:
        return [ending for each in self._members for ending in each.take_endings()]

    def history(self) -> list[Any] | None:
        histories = self._each(Single.history)
        return None if None in histories else histories

    def replay(self, history: Any) -> bool:
        is_replayed = isinstance(history, list) and all(self._each(Single.replay, history))
        self._look()
        return is_replayed

    def _look(self) -> None:
        self.observation = stack(self.observations, [each.observation for each in self._members])
        self.first = np.array([each.first for each in self._members])

    def _each(self, method: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        return list(map(method, self._members, *columns))


class Vectors(Several):
    """Vector environments, such as games that each have several agents, with their rows joined."""

    def __init__(self, members: Sequence[Single]) -> None:
        super().__init__(members)
        stops = np.cumsum([each.batch_shape[0] for each in members]).tolist()
        self._places, self.batch_shape = list(map(slice, [0, *stops], stops)), (stops[-1],)

    def step(self, action: Nest) -> Outcome:
        leaves = self.actions.flatten(action)
        actions = (self.actions.unflatten(x[rows] for x in leaves) for rows in self._places)
        successors, *others = zip(*self._each(Vector.step, actions), strict=True)
        self._look()
        return Outcome(self._joined(successors), *map(np.concatenate, others))

    def _look(self) -> None:
        self.observation = self._joined([each.observation for each in self._members])
        self.first = np.concatenate([each.first for each in self._members])

    def _joined(self, batches: Sequence[Nest]) -> Nest:
        return self.observations.map(lambda _, *leaves: np.concatenate(leaves), *batches)


class Parallel(Several):
    """As `Several`, but each `Single` runs in a worker. Those here only mirror them."""

    def __init__(self, env: Processes) -> None:
        spaces = env.call(_start)
        _require_same(spaces)
        super().__init__([Single(None, *own) for own in spaces])
        self._processes = env

    def history(self) -> list[Any] | None:
        with contextlib.suppress(ChildProcessError):  # All else can still be saved.
            return super().history()
        return None

    def _each(self, method: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        replies = self._processes.call(_run, [method] * len(self._members), *columns)
        results, views, statistics = zip(*replies, strict=True)
        for member, (observation, first, endings) in zip(self._members, views, strict=True):
            member.observation, member.first = observation, first
            member._endings += endings
        self._processes.statistics = list(statistics)
        return list(results)


def _with_rows(layout: Layout, batch: Nest, chosen: np.ndarray, rows: Nest) -> Nest:
    changed = layout.map(lambda _, leaf: leaf.copy(), batch)
    layout.map(lambda _, leaf, new: leaf.__setitem__(chosen, new), changed, rows)
    return changed


def _start(worker: Worker) -> tuple[Nest, Nest]:
    worker.adapter = _single(worker.env)
    return worker.adapter.observations.nest, worker.adapter.actions.nest


def _run(worker: Worker, method: Callable[..., Any], *arguments: Any) -> tuple[Any, Any, Any]:
    single = worker.adapter
    result = method(single, *arguments)
    view = single.observation, single.first, single.take_endings()
    return result, view, single._statistics.read()


def adapt(env: Environments) -> Single | Several:
    """The adapter for an environment, a vector one, a list of either, or worker processes."""
    if isinstance(env, Processes):
        return Parallel(env)
    members: Sequence[Any] = (env or [None]) if isinstance(env, (list, tuple)) else [env]
    are_vectors = all(isinstance(each, gymnasium.vector.VectorEnv) for each in members)
    adapted = [Vector(each) if are_vectors else _single(each) for each in members]
    _require_separate(members)
    _require_same([(each.observations.nest, each.actions.nest) for each in adapted])
    return adapted[0] if len(adapted) == 1 else (Vectors if are_vectors else Several)(adapted)


def _single(env: Any) -> Single:
    gym_api.require_env(env := as_gymnasium(env))
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise TypeError("env: a vector environment cannot be among single ones, or in a worker.")
    if hasattr(env, "num_envs"):
        raise TypeError(f"env: expected Gymnasium's vector environments only, got {env!r}.")
    return Single(env, env.observation_space, env.action_space)


def _require_same(spaces: Sequence[tuple[Nest, Nest]]) -> None:
    for index, own in enumerate(spaces):
        if own != spaces[0]:
            raise ValueError(f"env/{index}: expected the spaces {spaces[0]}, got {own}.")


def _require_separate(members: Sequence[object]) -> None:
    """Two wrappers around one environment would each see the other's steps."""
    cores = [getattr(each, "unwrapped", each) for each in members]
    synchronous = [each for each in cores if isinstance(each, gymnasium.vector.SyncVectorEnv)]
    cores += [getattr(inner, "unwrapped", inner) for each in synchronous for inner in each.envs]
    if len(set(map(id, cores))) < len(cores):
        raise ValueError("env: expected separate environments, got the same one twice.")
