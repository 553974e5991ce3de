"""Says which critics can value a policy's actions in logs."""

from __future__ import annotations

from typing import Any

from tfpolicies._core.legality import masks
from tfpolicies.specs import Spec
from tfpolicies.values.critics import ActionValue, DiscreteActionValues

Critic = ActionValue | DiscreteActionValues


def require_critic(critic: Critic, policy: Any) -> None:
    """The critic must value actions: those of the policy, unless that is `None`."""
    if not isinstance(critic, Critic):
        raise TypeError(
            "critic: expected a values.ActionValue or DiscreteActionValues, got "
            f"{type(critic).__name__}."
        )
    spec = critic.action_spec
    if isinstance(critic, DiscreteActionValues) and not (isinstance(spec, Spec) and not spec.shape):
        raise ValueError(
            "critic: it values each choice by itself, and not the whole action. Use an ActionValue."
        )
    if policy is None:
        return
    for name in ("observation_spec", "action_spec"):
        ours, theirs = getattr(policy, name), getattr(critic, name)
        if masks.two_valued(ours) != masks.two_valued(theirs):
            raise ValueError(f"critic: expected the policy's {name} {ours}, got {theirs}.")
    if isinstance(critic, ActionValue) and critic.state_spec != ():
        raise ValueError(
            "critic: an ActionValue with memory cannot value actions that were not taken."
        )
    if policy.traits().has_latent:
        raise ValueError("critic: it does not see the latent, so it cannot serve a LatentPolicy.")
