"""Trained Stable-Baselines3 agents as our policies. It needs neither that library nor PyTorch."""

from tfpolicies.interop.sb3.loading import load

__all__ = ["load"]
