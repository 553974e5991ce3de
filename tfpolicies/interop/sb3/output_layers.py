"""Chooses the head that equals an agent's last layers, and finds its weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tfpolicies import heads
from tfpolicies._core import choices
from tfpolicies.heads.log_scale import FeatureNoiseGaussian, LogScaleGaussian
from tfpolicies.interop.sb3.archive import Agent
from tfpolicies.interop.sb3.weights import Weights
from tfpolicies.specs import Array

_DEFAULT_CLIP_MEAN = 2.0
_LEAST_SCALE = 1e-4
_EXPLN_EPSILON = 1e-6


class Output(NamedTuple):
    """A head, or `None` for action values, and the weights of its `dense` layer.

    Attributes:
        others: Its other weights, by attribute. They have a row for each feature, or no rows.
    """

    head: heads.Head | None
    kernel: Array
    bias: Array
    others: dict[str, Array]


def actor_critic(agent: Agent, weights: Weights, last: str, inputs: int) -> Output:
    """For PPO, A2C and TRPO."""
    action = agent.action
    if action.kind == "binary":
        return Output(heads.Bernoulli(), *weights.linear(last, inputs, action.size), {})
    if action.kind == "discrete":
        return masked(agent, weights, last, inputs)
    _require_floats(agent)
    kernel, bias = weights.linear(last, inputs, action.size)
    if agent.uses_sde:
        head = FeatureNoiseGaussian(squash=bool(agent.options.get("squash_output")))
        return Output(head, kernel, bias, _sde_scales(agent, weights, "log_std", inputs))
    if agent.options.get("squash_output"):
        raise ValueError(
            "it has squash_output without gSDE, so its predict rescales actions that training did "
            "not. For the actions that it was trained on, save it again without squash_output"
        )
    scale = np.exp(weights.take("log_std", action.size).astype(np.float64))
    least = min(_LEAST_SCALE, float(scale.min()) / 2)
    # The inverse of our scale's formula, for `init_scale=1`.
    softplus = (scale - least) * math.log(2) / (1 - least)
    raw_scale = softplus + np.log(-np.expm1(-softplus))
    gaussian = heads.Gaussian(scale="global", init_scale=1.0, min_scale=least, squash=False)
    return Output(gaussian, kernel, bias, {"raw_scale": raw_scale})


def masked(agent: Agent, weights: Weights, last: str, inputs: int) -> Output:
    """For MaskablePPO, in which even a flag has a logit for each of its values."""
    logits = int(choices.counts(agent.action).sum())
    return Output(heads.Categorical(), *weights.linear(last, inputs, logits), {})


def soft_actor(agent: Agent, weights: Weights, last: str, inputs: int) -> Output:
    """For SAC and TQC."""
    _require_floats(agent)
    size = agent.action.size
    if agent.uses_sde:
        limit = float(agent.options.get("clip_mean", _DEFAULT_CLIP_MEAN))
        kernel, bias = weights.linear(f"{last}.0" if limit > 0 else last, inputs, size)
        head = FeatureNoiseGaussian(clip_mean=limit if limit > 0 else None)
        return Output(head, kernel, bias, _sde_scales(agent, weights, "actor.log_std", inputs))
    both = weights.linear(last, inputs, size), weights.linear("actor.log_std", inputs, size)
    kernel, bias = (np.concatenate(pair, axis=-1) for pair in zip(*both, strict=True))
    return Output(LogScaleGaussian(), kernel, bias, {})


def deterministic(agent: Agent, weights: Weights, last: str, inputs: int) -> Output:
    """For TD3 and DDPG."""
    _require_floats(agent)
    return Output(heads.Deterministic(), *weights.linear(last, inputs, agent.action.size), {})


def action_values(agent: Agent, weights: Weights, last: str, inputs: int) -> Output:
    """For DQN."""
    return Output(None, *weights.linear(last, inputs, int(choices.counts(agent.action).sum())), {})


def mean_of_quantiles(agent: Agent, weights: Weights, last: str, inputs: int) -> Output:
    """For QR-DQN. The mean of a linear layer's outputs is a linear layer."""
    count = int(choices.counts(agent.action).sum())
    kernel, bias = weights.linear(last, inputs)
    kernel, bias = kernel.reshape(inputs, -1, count), bias.reshape(-1, count)
    return Output(None, kernel.mean(axis=1), bias.mean(axis=0), {})


def _require_floats(agent: Agent) -> None:
    if not agent.action.is_continuous:
        raise ValueError(f"it draws floats, but its action space is {agent.action}")


def _sde_scales(agent: Agent, weights: Weights, name: str, inputs: int) -> dict[str, Array]:
    size = agent.action.size
    log_scale = weights.take(name, inputs, size if agent.options.get("full_std", True) else 1)
    if agent.options.get("use_expln"):  # Above 1, the scale grows only as a logarithm.
        slow = np.log1p(np.log1p(np.maximum(log_scale, 0) + _EXPLN_EPSILON))
        log_scale = np.where(log_scale > 0, slow, log_scale)
    return {"log_scale": np.broadcast_to(log_scale, (inputs, size))}
