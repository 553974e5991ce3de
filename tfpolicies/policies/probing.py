"""Finds out what a policy does, mostly by running it on example rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfpolicies._core import models
from tfpolicies._core.rows import Rows, example_rows
from tfpolicies._system import compat
from tfpolicies.distributions import Distribution

if TYPE_CHECKING:
    from tfpolicies.policies.policy import Policy


def example_row(policy: Policy) -> Rows:
    """One row that is valid for the policy, in which every mask allows everything."""
    bounded = models.arguments(policy).bounded
    return example_rows(policy.observation_spec, policy.state_spec, bounded)


def example_distribution(policy: Policy) -> Distribution:
    """The policy's distribution for `example_row`."""
    return policy.pure_distribution(example_row(policy))[0]


def require_density(policy: Policy) -> None:
    """Refuses a policy that has a point mass among its actions."""
    if any(
        leaf.spec.size and not leaf.noise_size for leaf in example_distribution(policy).leaves()
    ):
        raise ValueError(
            "it takes the log-probs of random actions, and a Deterministic head has none; use a "
            "stochastic head."
        )


def build_layers(policy: Policy) -> None:
    """Builds and lists what was made after `set_specs`, as a wrapper's own layers are."""
    models.arguments(policy)  # Refuses a policy that has no specs.
    if not all(layer.built for layer in compat.all_layers(policy)):
        policy.pure_step(example_row(policy), None)
    models.list_weights(policy)
