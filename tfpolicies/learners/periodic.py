"""The callback that scores a policy while it trains."""

from __future__ import annotations

import contextlib
import math
import numbers
import pathlib
import random
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tfpolicies._core.layout import Layout
from tfpolicies._system import checks, notices
from tfpolicies.environments import gym_api, infos, statistics
from tfpolicies.learners import best, evaluation
from tfpolicies.learners.collector import require_same_spaces
from tfpolicies.learners.logger import Row
from tfpolicies.policies import saving
from tfpolicies.runtimes.compiled import TrainingActor

if TYPE_CHECKING:
    from tfpolicies.learners.learner import Learner


class Evaluation:
    """A callback for `Learner.learn` that plays greedy episodes, and keeps the best policy.

    It logs the means `eval_return`, `eval_length` and, if the environment reports `is_success`,
    `eval_success_rate`. If `learn` has a directory, the policy with the highest `eval_return` is
    there as `best.keras`. It leaves training as it would be without it, and keeps its state in
    the learner's `history`, so a new one goes on where the last left off.

    Args:
        env: One environment, which training does not use.
        every: It plays at the first logged row at or after each multiple of this many steps,
            and at the last row of a call of `learn`.
        episodes: How many to play each time.
        stop_at: Training stops once `eval_return` is at least this, and does not resume while
            the latest one is.
        seed: Episode `i` is reset with `seed + i`, each time, so that scores are comparable.
        max_steps: Ends an episode that the environment does not, with a warning.
    """

    def __init__(
        self,
        env: gym_api.Env,
        every: int = 10_000,
        episodes: int = 20,
        stop_at: float | None = None,
        *,
        seed: int = 0,
        max_steps: int = 10_000,
    ) -> None:
        if isinstance(env, (list, tuple)) or hasattr(env, "num_envs"):
            raise TypeError(f"env: expected one environment to evaluate on, got {env!r}.")
        gym_api.require_env(env)
        if stop_at is not None:
            if isinstance(stop_at, bool) or not isinstance(stop_at, numbers.Real):
                raise TypeError(f"stop_at: expected a mean return or None, got {stop_at!r}.")
            if math.isnan(stop_at):
                raise ValueError("stop_at: expected a mean return or None, got NaN.")
        self._env, self._stop_at = env, stop_at
        self._every = checks.integer(every, "every")
        self._episodes = checks.integer(episodes, "episodes")
        self._seed = checks.integer(seed, "seed", least=0, most=2**32 - 1)
        self._max_steps = checks.integer(max_steps, "max_steps")
        self._actor: TrainingActor | None = None

    def __call__(self, learner: Learner, metrics: Row) -> bool:
        """Adds the scores to `metrics` if they are due, and returns whether to stop."""
        run, latest = learner._callbacks, _latest(learner).get("steps", 0)
        due = learner.steps // self._every > latest // self._every
        if not due and not (run is not None and run.last_row and learner.steps > latest):
            return False
        self._require_fit(learner)
        with self._apart(learner):
            scores = self._play(learner)
            if run is not None and run.best is not None:
                run.best.offer(learner.policy, learner.steps, scores[best.SCORE])
        metrics.update(scores)
        return self._reached(scores)

    def _prepare(self, learner: Learner, saves: bool) -> bool:
        """Fails now if it would fail later, and returns whether training has already stopped."""
        self._require_fit(learner)
        if saves:
            with self._apart(learner), tempfile.TemporaryDirectory() as scratch:
                saving.save(learner.policy, pathlib.Path(scratch, best.FILE))
        if reached := self._reached(latest := _latest(learner)):
            notices.warn_once(
                f"The run scored {latest[best.SCORE]:.6g} at step {latest['steps']:,}, so it has "
                f"reached stop_at={self._stop_at}. Raise or drop that to train on."
            )
        return reached

    def _reached(self, row: Row) -> bool:
        if self._stop_at is None or best.SCORE not in row:
            return False
        return bool(row[best.SCORE] >= self._stop_at)

    def _require_fit(self, learner: Learner) -> None:
        if learner.collector and _cores(self._env) & _cores(learner.collector._given_env):
            raise ValueError(
                "Evaluation: this environment is also used for training, whose episodes it would "
                "cut short. Make a second one."
            )
        policy, env = learner.policy, self._env
        require_same_spaces(policy.observation_spec, Layout(env.observation_space, "observation"))
        require_same_spaces(policy.action_spec, Layout(env.action_space, "action"))

    def _play(self, learner: Learner) -> Row:
        if self._actor is None or self._actor.policy is not learner.policy:
            self._actor = TrainingActor(learner.policy)
        self._actor.refresh()
        played = evaluation.play(
            self._actor, self._env, self._episodes, seed=self._seed, max_steps=self._max_steps,
            warn=lambda _: notices.warn_once(
                f"Evaluation cuts episodes that have not ended after max_steps={self._max_steps}."
            ),
        )  # fmt: skip
        if not np.isfinite(played["return"]).all():
            raise FloatingPointError("Evaluation: the environment gave a non-finite reward.")
        names = {"return": best.SCORE, "length": "eval_length", infos.SUCCESS: "eval_success_rate"}
        return {names[name]: float(np.mean(values)) for name, values in played.items()}

    @contextlib.contextmanager
    def _apart(self, learner: Learner) -> Iterator[None]:
        """Puts back what two environments may share: global generators and running statistics."""
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        training = learner.collector._statistics if learner.collector else statistics.Statistics([])
        moments = training.read()
        try:
            random.seed(self._seed)
            np.random.seed(self._seed)
            statistics.Statistics(self._env).write(moments)  # The scale that the policy knows.
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            training.write(moments)


def _latest(learner: Learner) -> Row:
    return next((row for row in reversed(learner.history) if best.SCORE in row), {})


def _cores(env: object) -> set[int]:
    return {id(getattr(layer, "unwrapped", layer)) for layer in statistics.layers(env)}
