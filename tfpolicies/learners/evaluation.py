"""Plays whole episodes."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import tree

from tfpolicies._core.layout import Layout
from tfpolicies._system import checks
from tfpolicies.environments import gym_api, infos
from tfpolicies.learners.collector import require_finite
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes.compiled import CompiledPolicy
from tfpolicies.specs import Nest
from tfpolicies.step import Actor
from tfpolicies.tensordict import TensorDict

DEFAULT_CUT = 10_000  # The steps of an episode, in a task that has no time limit.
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
    episodes, max_steps = checks.integer(episodes, "episodes"), longest_episode(env, max_steps)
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


def longest_episode(env: gym_api.Env, max_steps: int | None) -> int | None:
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
