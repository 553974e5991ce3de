"""Names that `Policy.traits` replaces."""

from __future__ import annotations

from tfpolicies._core.rows import Rows
from tfpolicies.distributions import Distribution
from tfpolicies.policies.policy import Policy


def example_row(policy: Policy) -> Rows:
    """Use `policy.traits().example_rows`."""
    return policy.traits().example_rows


def example_distribution(policy: Policy) -> Distribution:
    """Use `policy.traits().example`."""
    return policy.traits().example


def require_density(policy: Policy) -> None:
    """Use `policy.traits().require_density`."""
    policy.traits().require_density()
