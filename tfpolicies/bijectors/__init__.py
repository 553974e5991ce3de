"""TensorFlow Probability bijectors: the map to an action's bounds, and a flow."""

from tfpolicies.bijectors.bounds import Bounds
from tfpolicies.bijectors.coupling_flow import CouplingFlow

__all__ = ["Bounds", "CouplingFlow"]
