"""Plays whole episodes: once, or as a callback that scores a policy while it trains."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import numbers
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
import tree

from tfpolicies._core.layout import Layout
from tfpolicies._core.partial import part_of
from tfpolicies._system import checks, notices
from tfpolicies._system.rollback import seeded_globals
from tfpolicies.environments import adapters, gym_api, infos, statistics
from tfpolicies.environments.adapters import AnyEnv
from tfpolicies.environments.py_environment import as_gymnasium
from tfpolicies.learners.collector import (
    require_finite,
    require_mask_kept,
    require_same_spaces,
    whole_observation,
)
from tfpolicies.learners.learner import Learner
from tfpolicies.networks import trunk
from tfpolicies.policies.files import saving
from tfpolicies.policies.policy import Policy
from tfpolicies.runs.directory import Run
from tfpolicies.runs.log import Row
from tfpolicies.runtimes.compiled import CompiledPolicy, TrainingActor
from tfpolicies.specs import Nest
from tfpolicies.step import Actor
from tfpolicies.tensordict import TensorDict

DEFAULT_CUT = 10_000  # The steps of an episode, in a task that has no time limit.
_RETURN, _BROKEN = "eval_return", "eval_broken_episodes"
_MEANS = {"return": _RETURN, "length": "eval_length", infos.SUCCESS: "eval_success_rate"}
_logger = logging.getLogger(__name__)


def evaluate(
    policy: Actor,
    env: AnyEnv,
    episodes: int = 100,
    *,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int | None = None,
    on_step: Callable[[int], None] | None = None,
    max_cut: int | None = None,
) -> npt.NDArray[np.float64]:
    """The return of each episode. It changes neither weights nor normaliser statistics.

    Args:
        policy: Any `Actor`. A live policy is compiled first, for speed. It may declare only some
            keys of the observation.
        env: One environment of Gymnasium, `gym` or TF-Agents, or a Gymnasium vector environment.
            That plays in rounds, each from a reset until every member has ended one episode.
        episodes: How many to play.
        seed: Episode `i`, or the round that starts with it, is reset with `seed + i`. It also
            seeds sampled actions.
        deterministic: Whether to act greedily.
        max_steps: Ends an episode that the environment does not, with a warning. By default a task
            with a time limit is played up to that, and any other for 10,000 steps.
        on_step: Called with the episode's number before each step, for example to render.
        max_cut: Stops once `max_steps` has ended this many episodes, and so returns fewer.
    """
    return play_episodes(
        policy, env, episodes, seed=seed, deterministic=deterministic, max_steps=max_steps,
        on_step=on_step, max_cut=max_cut,
    )["return"]  # fmt: skip


def play_episodes(
    policy: Actor,
    env: AnyEnv,
    episodes: int = 100,
    *,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int | None = None,
    on_step: Callable[[int], None] | None = None,
    max_cut: int | None = None,
) -> TensorDict:
    """As `evaluate`, with the same arguments, but it tells more of each episode.

    Returns:
        NumPy arrays `[episodes]`: the float64 `return`, the int64 `length` and, if the `info` of
        any episode's last step has it, the boolean `is_success`, false where it is missing.
        Under `info` is each episode's sum of every other finite number in its steps' `info`, for up
        to 32 names; that key is missing if there are none.
    """
    env = as_gymnasium(env)
    episodes, max_steps = checks.integer(episodes, "episodes"), _longest_episode(env, max_steps)
    max_cut = None if max_cut is None else checks.integer(max_cut, "max_cut")
    size = _batch_size(env)
    actor: Actor = CompiledPolicy(policy, size) if isinstance(policy, Policy) else policy
    options = {"deterministic": deterministic, "seed": np.random.default_rng(seed)}
    player = _Player(actor, options, episodes, max_steps, on_step or (lambda _: None))
    if isinstance(env, gymnasium.vector.VectorEnv):
        play = functools.partial(player.play_batch, adapters.Vector(env))
    else:
        play = functools.partial(player.play_one, env)
    cut = 0
    for start in range(0, episodes, size):
        played, was_cut = min(start + size, episodes), bool(cut)
        unfinished = play(start, seed + start)
        cut += len(unfinished)
        if cut and not was_cut and played < episodes:  # Said at once, as the rest may take minutes.
            _logger.warning(
                f"Episode {unfinished[0] + 1} did not end, and was cut at {max_steps} steps."
            )
        if max_cut is not None and cut >= max_cut:
            break
    if cut:
        _logger.warning(f"{cut} of {played} episodes were cut at {max_steps} steps.")
    return TensorDict(tree.map_structure(lambda x: x[:played], player.columns()), (played,))


class _Player:
    """Plays episodes and keeps their totals. Each `play_*` returns the episodes that it cut."""

    def __init__(
        self,
        actor: Actor,
        options: dict[str, Any],
        episodes: int,
        max_steps: int | None,
        on_step: Callable[[int], None],
    ) -> None:
        self._actor, self._options = actor, options
        self._max_steps, self._on_step = max_steps, on_step
        self._actions, self._observed = Layout(actor.action_spec, "action"), actor.observation_spec
        self._returns, self._lengths = np.zeros(episodes), np.zeros(episodes, np.int64)
        self._successes: list[float | None] = [None] * episodes
        self._sums = infos.Sums(episodes)

    def play_one(self, env: gym_api.Env, episode: int, seed: int) -> list[int]:
        observation, state = gym_api.reset(env, seed)[0], None
        require_mask_kept(observation, part_of(observation, self._observed))
        for _ in itertools.islice(itertools.count(), self._max_steps):
            self._on_step(episode)
            action, state = self._act(observation, state)
            action = gym_api.plain_action(self._actions, action)
            observation, reward, terminated, truncated, info = gym_api.step(env, action)
            self._add(episode, reward, infos.numbers(info))
            if terminated or truncated:
                return []
        return [episode]

    def play_batch(self, env: adapters.Vector, start: int, seed: int) -> list[int]:
        """Only each member's first episode counts, or those that end sooner would count more."""
        env.reset(seed)
        require_mask_kept(env.observation, part_of(env.observation, self._observed))
        running, state = list(range(min(*env.batch_shape, len(self._returns) - start))), None
        for _ in itertools.islice(itertools.count(), self._max_steps):
            self._on_step(start + running[0])
            action, state = self._act(env.observation, state, first=env.first)
            _, rewards, terminated, truncated, _ = env.step(action)
            for member in running:
                self._add(start + member, rewards[member], env.numbers(member))
            running = [each for each in running if not (terminated[each] or truncated[each])]
            if not running:
                break
        return [start + member for member in running]

    def columns(self) -> dict[str, Nest]:
        """What `play_episodes` returns."""
        columns: dict[str, Nest] = {"return": self._returns, "length": self._lengths}
        if any(each is not None for each in self._successes):
            columns[infos.SUCCESS] = np.array([bool(each) for each in self._successes])
        return columns | ({"info": self._sums.by_name} if self._sums.by_name else {})

    def _add(self, episode: int, reward: float, numbers: infos.Numbers) -> None:
        self._returns[episode] += reward
        self._lengths[episode] += 1
        self._successes[episode] = numbers.get(infos.SUCCESS)
        self._sums.add(episode, numbers)

    def _act(self, whole: Nest, state: Nest, **restarts: Nest) -> tuple[Nest, Nest]:
        actor, observation = self._actor, part_of(whole, self._observed)
        require_finite(observation, "observation")
        if actor.state_spec == ():  # An export's greedy log-prob would take a second call.
            return actor.actions(observation, **self._options), None
        step = actor.act(observation, state, **restarts, **self._options)
        if np.isnan(step.log_prob).any():
            raise FloatingPointError(
                "The policy's log-prob is NaN: a mask allows no action, an observation is out of "
                "range, or the weights have diverged."
            )
        return step.action, step.state


def _batch_size(env: AnyEnv) -> int:
    return env.num_envs if isinstance(env, gymnasium.vector.VectorEnv) else 1


def _longest_episode(env: AnyEnv, max_steps: int | None) -> int | None:
    """After how many steps an episode is cut; `None` if the task's own time limit ends it."""
    if max_steps is not None:
        return checks.integer(max_steps, "max_steps")
    return None if gym_api.has_time_limit(env) else DEFAULT_CUT


class Evaluation:
    """A callback for `Learner.learn` that plays greedy episodes, and keeps the best policy.

    It logs the means `eval_return`, `eval_length` and, if the environment reports `is_success`,
    `eval_success_rate`. If `learn` has a directory, the policy with the highest score is there as
    `best.keras`. A policy that comes trained is also scored before its first step. It leaves
    training as it would be without it, and a new one goes on where the last left off.

    Episodes with a non-finite reward are left out and counted in `eval_broken_episodes`. Such an
    evaluation chooses no best policy.

    Args:
        env: One environment or one vector environment, which training does not use.
        every: It plays at the first logged row at or after each multiple of this many steps,
            and at the last row of a call of `learn`.
        episodes: How many to play each time.
        stop_at: Training stops once the score is at least this, and does not resume while
            the latest one is.
        score: A function from what `play_episodes` returns to the number that chooses the best
            policy, which is logged as `eval_score`. Minus infinity rules a policy out. Default:
            the mean return.
        seed: Episode `i` is reset with `seed + i`, each time, so that scores are comparable.
        max_steps: Ends an episode that the environment does not, with a warning. Default: the
            task's own time limit, or else 10,000.
    """

    def __init__(
        self,
        env: AnyEnv,
        every: int = 10_000,
        episodes: int = 20,
        stop_at: float | None = None,
        *,
        score: Callable[[TensorDict], float] | None = None,
        seed: int = 0,
        max_steps: int | None = None,
    ) -> None:
        is_vector = isinstance(env, gymnasium.vector.VectorEnv)
        if isinstance(env, (list, tuple)) or (hasattr(env, "num_envs") and not is_vector):
            raise TypeError(f"env: expected one environment to evaluate on, got {env!r}.")
        gym_api.require_env(env := as_gymnasium(env))
        is_number = isinstance(stop_at, numbers.Real) and not isinstance(stop_at, bool)
        if stop_at is not None and (not is_number or math.isnan(stop_at)):
            raise ValueError(f"stop_at: expected a score or None, got {stop_at!r}.")
        if not (score is None or callable(score)):
            raise TypeError(f"score: expected a function of the episodes, got {score!r}.")
        self._env, self._stop_at, self._score = env, stop_at, score
        self._metric = _RETURN if score is None else "eval_score"
        self.every = checks.integer(every, "every")
        self._episodes = checks.integer(episodes, "episodes")
        self._seed = checks.integer(seed, "seed", least=0, most=2**32 - 1)
        self._max_steps = _longest_episode(env, max_steps)
        self._actor: TrainingActor | None = None
        self._run: Run | None = None
        self._best = -math.inf

    def __call__(self, learner: Learner, metrics: Row) -> bool:
        """Adds the scores to `metrics` if they are due, and returns whether to stop."""
        if _RETURN in metrics:
            raise ValueError(
                "callbacks: expected at most one Evaluation, since there is one eval_return and "
                "one best.keras. For other scores, call learners.evaluate in a function."
            )
        is_due = learner.steps // self.every > _latest(learner).get("steps", 0) // self.every
        return is_due and self._evaluate(learner, metrics)

    def on_start(self, learner: Learner, metrics: Row, run: Run | None) -> bool:
        """Fails now if it would fail later, and returns whether the run has already stopped."""
        self._require_fit(learner)
        self._run, self._best = run, -math.inf
        if run is not None:
            with self._apart(learner), tempfile.TemporaryDirectory() as scratch:
                saving.save(learner.policy, pathlib.Path(scratch, run.best.name))
            if run.best.exists():
                scores = [row[self._metric] for row in learner.history if self._metric in row]
                self._best = run.best_score(self._metric, max(scores, default=-math.inf))
            if not run.checkpoint.exists():  # A best policy with none would stop any resume.
                learner.save(run.checkpoint)
        if not learner.history and trunk.is_trained(learner.policy):
            return self._evaluate(learner, metrics)
        if reached := self._reached(latest := _latest(learner)):
            notices.warn_once(
                f"The run scored {latest[self._metric]:.6g} at step {latest['steps']:,}, so it has "
                f"reached stop_at={self._stop_at}. Raise or drop that to train on."
            )
        return reached

    def on_end(self, learner: Learner, metrics: Row) -> None:
        """Scores the last policy, unless that has just been done."""
        if _RETURN not in metrics:
            self._evaluate(learner, metrics)

    def _evaluate(self, learner: Learner, metrics: Row) -> bool:
        with self._apart(learner):
            played = self._play(learner)
            metrics |= {_MEANS[x]: float(np.mean(played[x])) for x in _MEANS if x in played}
            if broken := self._episodes - len(played["return"]):
                metrics[_BROKEN] = broken
                notices.warn_once("An evaluation met a non-finite reward, so it is ruled out.")
                return False
            score = metrics[_RETURN] if self._score is None else float(self._score(played))
            if score != -math.inf:
                metrics[self._metric] = score
            if self._run is not None and self._best < score < math.inf:
                write = functools.partial(saving.write, learner.policy)
                self._run.replace_best(write, self._metric, score)
                self._best = score
        return self._reached(metrics)

    def _reached(self, row: Row) -> bool:
        score = math.nan if _BROKEN in row else row.get(self._metric, math.nan)
        return self._stop_at is not None and score >= self._stop_at

    def _require_fit(self, learner: Learner) -> None:
        if learner.collector and _cores(self._env) & _cores(learner.collector.env):
            raise ValueError(
                "Evaluation: this environment is also used for training, whose episodes it would "
                "cut short. Make a second one."
            )
        env = adapters.adapt(self._env)
        whole_observation(learner.policy, env.observations.nest)
        require_same_spaces(learner.policy.action_spec, env.actions)

    def _play(self, learner: Learner) -> TensorDict:
        if self._actor is None or self._actor.policy is not learner.policy:
            self._actor = TrainingActor(learner.policy, _batch_size(self._env))
        self._actor.refresh()
        played = play_episodes(
            self._actor, self._env, self._episodes, seed=self._seed, max_steps=self._max_steps
        )
        if not (is_finite := np.isfinite(played["return"])).any():
            raise FloatingPointError("Evaluation: the environment gave a non-finite reward.")
        return played if is_finite.all() else played[is_finite]

    @contextlib.contextmanager
    def _apart(self, learner: Learner) -> Iterator[None]:
        """Puts back what two environments may share: global generators and running statistics."""
        training = learner.collector.statistics if learner.collector else statistics.Statistics([])
        moments = training.read()
        try:
            statistics.Statistics(self._env).write(moments)  # The scale that the policy knows.
            with seeded_globals(self._seed):
                yield
        finally:
            training.write(moments)


def _latest(learner: Learner) -> Row:
    return next((row for row in reversed(learner.history) if _RETURN in row), {})


def _cores(env: object) -> set[int]:
    return {id(getattr(layer, "unwrapped", layer)) for layer in statistics.layers(env)}
