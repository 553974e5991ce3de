"""Makes a learner's `Hindsight` from its environment, and checks that the two agree."""

from __future__ import annotations

import numpy as np
import tree

from tfpolicies.environments.goals import goal_functions
from tfpolicies.replay import hindsight
from tfpolicies.replay.hindsight import Hindsight
from tfpolicies.specs import Nest


def make_hindsight(setting: str | Hindsight, env: object, observation: Nest) -> Hindsight:
    """What the setting means, for an environment or `None`, and its observation's specs."""
    hindsight.require_goals(observation)
    if isinstance(setting, Hindsight):
        return setting
    functions = goal_functions(env)
    if "compute_reward" not in functions:
        raise ValueError(
            "hindsight: expected an environment with a compute_reward method. For a function of "
            "your own, pass hindsight=tfpolicies.Hindsight(compute_reward)."
        )
    return Hindsight(functions["compute_reward"], functions.get("compute_terminated"), setting)


def disagreement(relabelling: Hindsight, rollout: dict[str, Nest]) -> str | None:
    """Says so if a rollout's rewards or endings are not what the functions give for its goals."""
    goals = (
        rollout["next_observation"][hindsight.ACHIEVED],
        rollout["observation"][hindsight.DESIRED],
    )
    goals, paid, ended = tree.map_structure(
        lambda leaf: leaf[rollout["valid"]], (goals, rollout["reward"], rollout["terminated"])
    )
    if not np.allclose(hindsight.rewards(relabelling, *goals), paid, rtol=1e-4, atol=1e-4):
        return (
            "The environment's rewards differ from its compute_reward, as under a wrapper that "
            "changes rewards or observations. Steps with hindsight would be paid otherwise."
        )
    if np.any(hindsight.endings(relabelling, *goals) > ended):
        return "The environment goes on where its compute_terminated says that it has ended."
    return None
