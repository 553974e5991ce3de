"""Reads logs, and judges a policy from those of another."""

from tfpolicies.offline.estimation import Estimate, estimate
from tfpolicies.replay.logs import read_logs

__all__ = ["Estimate", "estimate", "read_logs"]
