"""Plays whole episodes."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from tfpolicies._core.layout import Layout
from tfpolicies._system import checks
from tfpolicies.environments import gym_api
from tfpolicies.learners.collector import require_finite
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes.compiled import CompiledPolicy
from tfpolicies.specs import Nest
from tfpolicies.step import Actor

_logger = logging.getLogger(__name__)


def evaluate(
    policy: Actor,
    env: gym_api.Env,
    episodes: int = 100,
    *,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int = 10_000,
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
        max_steps: Ends an episode that the environment does not, with a warning.
        on_step: Called with the episode's number before each step, for example to render.
        max_cut: Stops once `max_steps` has ended this many episodes, and so returns fewer.
    """
    episodes = checks.integer(episodes, "episodes")
    max_cut = None if max_cut is None else checks.integer(max_cut, "max_cut")
    actor: Actor = CompiledPolicy(policy) if isinstance(policy, Policy) else policy
    actions = Layout(actor.action_spec, "action")
    options = {"deterministic": deterministic, "seed": np.random.default_rng(seed)}
    returns, cut = np.zeros(episodes), 0
    for episode in range(episodes):
        observation, state = gym_api.reset(env, seed + episode)[0], None
        for _ in range(max_steps):
            if on_step is not None:
                on_step(episode)
            action, state = _act(actor, observation, state, options)
            action = gym_api.plain_action(actions, action)
            observation, reward, terminated, truncated, _ = gym_api.step(env, action)
            returns[episode] += reward
            if terminated or truncated:
                break
        else:
            cut += 1
            if cut == 1 and episode + 1 < episodes:  # Said at once, as the rest may take minutes.
                _logger.warning(
                    "Episode %d did not end, and was cut at %d steps.", episode + 1, max_steps
                )
            if cut == max_cut:
                returns = returns[: episode + 1]
                break
    if cut:
        _logger.warning("%d of %d episodes were cut at %d steps.", cut, len(returns), max_steps)
    return returns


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
