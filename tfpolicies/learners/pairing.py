"""Says why a learner and a policy cannot work together, before any training."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies import distributions
from tfpolicies.layout import Layout
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.policies.latent import LatentPolicy
from tfpolicies.policies.policy import Policy
from tfpolicies.policies.smoothed import SmoothedPolicy


def unsmoothed(policy: Policy) -> Policy:
    """The policy whose marginal `policy` has."""
    return policy.policy if isinstance(policy, SmoothedPolicy) else policy


def require_likelihood_ratios(policy: Policy, learner: str, kl_cost: float) -> None:
    """Every part that trains must have a density, and must be what drew its values."""
    policy = unsmoothed(policy)
    if kl_cost and not isinstance(policy, LatentPolicy):
        raise ValueError("kl_cost: only a LatentPolicy has a KL to a prior.")
    if not policy.trainable_variables:
        return
    if not isinstance(policy, LatentPolicy):
        _refuse_point_masses(policy, learner)
        return
    if policy.mode != "sample" and policy.encoder.trainable_variables:
        raise ValueError(
            f"{learner} trains the encoder on its own samples: expected mode='sample' or a "
            f"frozen encoder, got mode={policy.mode!r}."
        )
    for part in (policy.encoder, policy.decoder):
        require_likelihood_ratios(part, learner, 0.0)


def require_soft_actor(policy: Policy) -> None:
    """SAC scores single replayed steps, and differentiates through continuous samples."""
    if policy.state_spec != ():
        raise ValueError("SAC replays single steps, so the policy can have no memory; use PPO.")
    _refuse_point_masses(policy, "SAC")
    parts = _parts(policy)
    if len({part.spec.is_continuous for part in parts}) > 1:
        raise ValueError("SAC needs actions that are all continuous or all discrete; use PPO.")
    for part in parts:
        exact = part.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        if part.spec.is_continuous and not exact:
            raise ValueError(
                f"SAC differentiates through samples, which is biased for a {part.name}; "
                "use a squashed head, or PPO."
            )


def require_critic(critic: Any, kind: type, policy: Policy) -> None:
    """The critic must be of this kind, and observe what the policy does."""
    if not isinstance(critic, kind):
        raise TypeError(f"critic: expected a values.{kind.__name__}, got {type(critic).__name__}.")
    observed = critic.observation_spec  # type: ignore[attr-defined]
    if observed != policy.observation_spec:
        raise ValueError(
            f"critic: expected it to observe {policy.observation_spec}, got {observed}."
        )


def normalizes(model: keras.layers.Layer) -> bool:
    """Whether any part of a policy or critic keeps running statistics."""
    return any(isinstance(part, Normalizer) for part in model._flatten_layers())


def has_images(policy: Policy) -> bool:
    """XLA's convolutions on a CPU are slower than TensorFlow's own."""
    specs = Layout(policy.observation_spec, "observation").specs
    return any(spec.kind == "box" and len(spec.shape) > 1 and spec.size > 256 for spec in specs)


def example_distribution(policy: Policy) -> distributions.Distribution:
    """The distribution for some valid observation; as a mask, it allows everything."""
    layout = Layout(policy.observation_spec, "observation")
    return policy.distribution(layout.map(lambda spec: np.clip(1, spec.low, spec.high)))


def _refuse_point_masses(policy: Policy, learner: str) -> None:
    if any(isinstance(part, distributions.Deterministic) for part in _parts(policy)):
        raise ValueError(
            f"{learner} learns from the log-probs of random actions, and a Deterministic head has "
            "none; use a stochastic head."
        )


def _parts(policy: Policy) -> list[distributions.Distribution]:
    """The distribution of each action leaf that holds any numbers."""
    whole = example_distribution(policy)
    parts = tf.nest.flatten(whole.parts) if isinstance(whole, distributions.Joint) else [whole]
    return [part for part in parts if part.spec.size]
