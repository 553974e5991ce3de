"""The former home of `Greedy`."""

from tfpolicies.distributions.categorical import Greedy

__all__ = ["Greedy"]
