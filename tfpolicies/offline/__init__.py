"""Judges a policy from the logs of another."""

from tfpolicies.offline.estimation import Estimate, estimate

__all__ = ["Estimate", "estimate"]
