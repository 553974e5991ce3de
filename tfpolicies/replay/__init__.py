"""Experience replay in NumPy."""

from tfpolicies.replay.hindsight import Hindsight
from tfpolicies.replay.pool import ReplayPool

__all__ = ["Hindsight", "ReplayPool"]
