"""Policies. Their public names are at the top of the package."""

# A file or a pickle of one policy can name any other, so all are registered with Keras together.
from tfpolicies.policies import (  # noqa: F401
    actor,
    chunked,
    constant,
    exploring,
    history,
    latent,
    q_policy,
    smoothed,
    uniform,
    wrapper,
)
