"""Makes a learner's `Hindsight` from its environment, and checks that the two agree."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import tree

from tfpolicies import networks
from tfpolicies._system.notices import warn_once
from tfpolicies._system.rollback import seeded_globals
from tfpolicies.environments import adapters, statistics
from tfpolicies.environments.goals import changing_wrapper, goal_functions
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.sac import soft_values
from tfpolicies.policies.actor import ActorPolicy
from tfpolicies.replay import hindsight
from tfpolicies.replay.hindsight import ACHIEVED, DESIRED, Hindsight
from tfpolicies.specs import Array, Nest

_PROBING_STEPS, _PROBING_ROWS = 20, 200  # At least so many in each environment, and in all.
# How much nearer or further a goal may have been, as a share, before it was rounded and stored.
_ROUNDING = 1e-3
_WAY_OUT = (
    "Train with hindsight=None (--set hindsight=none), or give the outermost wrapper a "
    "compute_reward and a compute_terminated that say what it does."
)


def suits(env: adapters.Environments) -> bool:
    """Whether SAC with hindsight would work, as far as a few steps show.

    It logs why not, if the environment only looks so. One with goals is reset and stepped, so ask
    before training starts.
    """
    adapter = adapters.adapt(env)
    observation, action = adapter.observations.nest, adapter.actions.nest
    if not isinstance(observation, dict) or DESIRED not in observation:
        return False
    if "compute_reward" not in goal_functions(env):
        return False
    try:
        with seeded_globals(0):
            problem = _probe(env, ActorPolicy(observation, action, networks.MLP(())))
    except (ValueError, FloatingPointError) as error:
        problem = str(error)
    if problem:
        warn_once(f"Training without hindsight. {problem.removesuffix(_WAY_OUT).rstrip()}")
    return not problem


def make_hindsight(setting: str | Hindsight, env: object, observation: Nest) -> Hindsight:
    """What the setting means, for an environment or `None`, and its observation's specs."""
    hindsight.require_goals(observation)
    if isinstance(setting, Hindsight):
        _require_own_goals(env, _methods_of(env, setting))
        return setting
    functions = goal_functions(env)
    if "compute_reward" not in functions:
        raise ValueError(
            "hindsight: expected an environment with a compute_reward method. For a function of "
            "your own, pass hindsight=tfpolicies.Hindsight(compute_reward)."
        )
    _require_own_goals(env, list(functions))
    return Hindsight(functions["compute_reward"], functions.get("compute_terminated"), setting)


def disagreement(relabelling: Hindsight, rollout: dict[str, Nest]) -> str | None:
    """Says so if a rollout's rewards or endings are not what the functions give for its goals."""
    paid, ended = (rollout[name][rollout["valid"]] for name in ("reward", "terminated"))
    is_paid, agrees = np.zeros((2, len(paid)), bool)
    for goals in _readings(rollout):
        fits = np.isclose(hindsight.rewards(relabelling, *goals), paid, rtol=1e-4, atol=1e-4)
        is_paid |= fits
        agrees |= fits & (hindsight.endings(relabelling, *goals) <= ended)
        if agrees.all():
            return None
    if is_paid.all():
        return f"The environment goes on where its compute_terminated says that it ends. {_WAY_OUT}"
    return (
        f"The environment's rewards, such as {paid[~is_paid][0]:.6g}, differ from its "
        f"compute_reward, so steps with hindsight would be paid otherwise. {_WAY_OUT}"
    )


def _readings(rollout: dict[str, Nest]) -> Iterator[tuple[Nest, Nest]]:
    """The achieved and desired goals by which the steps may have been judged, likeliest first."""
    before, after = rollout["observation"], rollout["next_observation"]
    achieved, *wanted = tree.map_structure(
        lambda leaf: leaf[rollout["valid"]], (after[ACHIEVED], before[DESIRED], after[DESIRED])
    )
    for desired in wanted:  # A task that hands out a new goal may show it a step late.
        yield achieved, desired
        for share in (-_ROUNDING, _ROUNDING):
            yield _nudged(achieved, desired, share), desired


def _nudged(achieved: Nest, desired: Nest, share: float) -> Nest:
    def nudge(start: Array, goal: Array) -> Array:
        return start + share * (goal - start) if start.dtype.kind == "f" else start

    return tree.map_structure(nudge, achieved, desired)


def _methods_of(env: object, relabelling: Hindsight) -> list[str]:
    """Which of its functions are the environment's own, and so know nothing of the wrappers."""
    layers = set(map(id, statistics.layers(env)))
    return [
        name
        for name in ("compute_reward", "compute_terminated")
        if id(getattr(getattr(relabelling, name), "__self__", relabelling)) in layers
    ]


def _require_own_goals(env: object, methods: list[str]) -> None:
    if wrapper := changing_wrapper(env, methods, (ACHIEVED, DESIRED)):
        raise ValueError(
            f"hindsight: {wrapper} changes the goals, so compute_reward would judge others than "
            f"its own. {_WAY_OUT}"
        )


def _probe(env: adapters.Environments, policy: ActorPolicy) -> str | None:
    running = statistics.Statistics(env)
    if wrappers := running.wrappers | running.remote_wrappers:  # A step would also move them.
        return f"{min(wrappers)} rescales what compute_reward takes or gives."
    soft_values.for_policy(policy, None)  # There may be too many actions for SAC.
    relabelling = make_hindsight("future", env, policy.observation_spec)
    collector = Collector(policy, env, 0)
    steps = max(_PROBING_STEPS, _PROBING_ROWS // collector.num_envs)
    return disagreement(relabelling, collector.collect(steps))
