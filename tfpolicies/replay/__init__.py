"""Experience replay in NumPy."""

from tfpolicies.replay.pool import ReplayPool

__all__ = ["ReplayPool"]
