"""The former home of `Conditional`."""

from tfpolicies.distributions.dependent import Conditional

__all__ = ["Conditional"]
