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

import numpy as np
import numpy.typing as npt
import tree

from tfpolicies._core.layout import Layout
from tfpolicies._system import checks, notices
from tfpolicies._system.rollback import seeded_globals
from tfpolicies.environments import gym_api, infos, statistics
from tfpolicies.learners.collector import require_finite, require_same_spaces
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
    env: gym_api.Env,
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
        policy: Any `Actor`. A live policy is compiled first, for speed.
        env: One Gymnasium or `gym` environment.
        episodes: How many to play.
        seed: Episode `i` is reset with `seed + i`; it also seeds sampled actions.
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
    env: gym_api.Env,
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
    episodes, max_steps = checks.integer(episodes, "episodes"), _longest_episode(env, max_steps)
    max_cut = None if max_cut is None else checks.integer(max_cut, "max_cut")
    actor: Actor = CompiledPolicy(policy) if isinstance(policy, Policy) else policy
    actions = Layout(actor.action_spec, "action")
    options = {"deterministic": deterministic, "seed": np.random.default_rng(seed)}
    returns, lengths, successes, cut = np.zeros(episodes), np.zeros(episodes, np.int64), [], 0
    sums = infos.Sums(episodes)
    for episode in range(episodes):
        observation, state, info = gym_api.reset(env, seed + episode)[0], None, None
        for _ in itertools.islice(itertools.count(), max_steps):
            if on_step is not None:
                on_step(episode)
            action, state = _act(actor, observation, state, options)
            action = gym_api.plain_action(actions, action)
            observation, reward, terminated, truncated, info = gym_api.step(env, action)
            returns[episode] += reward
            lengths[episode] += 1
            sums.add(episode, info)
            if terminated or truncated:
                break
        else:
            cut += 1
            if cut == 1 and episode + 1 < episodes:  # Said at once, as the rest may take minutes.
                _logger.warning(
                    f"Episode {episode + 1} did not end, and was cut at {max_steps} steps."
                )
        successes.append(infos.numbers(info).get(infos.SUCCESS))
        if cut == max_cut:
            break
    if cut:
        _logger.warning(f"{cut} of {len(successes)} episodes were cut at {max_steps} steps.")
    played: dict[str, Nest] = {"return": returns, "length": lengths}
    if any(each is not None for each in successes):
        played[infos.SUCCESS] = np.array([bool(each) for each in successes])
    if sums.by_name:
        played["info"] = sums.by_name
    played = tree.map_structure(lambda column: column[: len(successes)], played)
    return TensorDict(played, (len(successes),))


def _longest_episode(env: gym_api.Env, max_steps: int | None) -> int | None:
    """After how many steps an episode is cut; `None` if the task's own time limit ends it."""
    if max_steps is not None:
        return checks.integer(max_steps, "max_steps")
    return None if gym_api.has_time_limit(env) else DEFAULT_CUT


def _act(
    actor: Actor, observation: Nest, state: Nest, options: dict[str, Any]
) -> tuple[Nest, Nest]:
    require_finite(observation, "observation")
    if actor.state_spec == ():  # An export's greedy log-prob would take a second call.
        return actor.actions(observation, **options), None
    step = actor.act(observation, state, **options)
    if np.isnan(step.log_prob):
        raise FloatingPointError(
            "The policy's log-prob is NaN: a mask allows no action, an observation is out of "
            "range, or the weights have diverged."
        )
    return step.action, step.state


class Evaluation:
    """A callback for `Learner.learn` that plays greedy episodes, and keeps the best policy.

    It logs the means `eval_return`, `eval_length` and, if the environment reports `is_success`,
    `eval_success_rate`. If `learn` has a directory, the policy with the highest score is there as
    `best.keras`. A policy that comes trained is also scored before its first step. It leaves
    training as it would be without it, and a new one goes on where the last left off.

    Args:
        env: One environment, which training does not use.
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
        env: gym_api.Env,
        every: int = 10_000,
        episodes: int = 20,
        stop_at: float | None = None,
        *,
        score: Callable[[TensorDict], float] | None = None,
        seed: int = 0,
        max_steps: int | None = None,
    ) -> None:
        if isinstance(env, (list, tuple)) or hasattr(env, "num_envs"):
            raise TypeError(f"env: expected one environment to evaluate on, got {env!r}.")
        gym_api.require_env(env)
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
        policy, env = learner.policy, self._env
        require_same_spaces(policy.observation_spec, Layout(env.observation_space, "observation"))
        require_same_spaces(policy.action_spec, Layout(env.action_space, "action"))

    def _play(self, learner: Learner) -> TensorDict:
        if self._actor is None or self._actor.policy is not learner.policy:
            self._actor = TrainingActor(learner.policy)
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
