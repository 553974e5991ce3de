"""TensorFlow Probability distributions that sample and score in one pass."""

from tfpolicies.distributions import adapter as _adapter  # noqa: F401  Registers the KLs to TFP.
from tfpolicies.distributions.beta import Beta
from tfpolicies.distributions.bounded import SquashedNormal
from tfpolicies.distributions.categorical import Bernoulli, Categorical
from tfpolicies.distributions.clipped_normal import ClippedNormal
from tfpolicies.distributions.deterministic import Deterministic
from tfpolicies.distributions.distribution import Distribution, Draw, concat, detach, reshape, split
from tfpolicies.distributions.joint import Joint
from tfpolicies.distributions.latent import WithLatent
from tfpolicies.distributions.transformed import Flow, Transformed
from tfpolicies.distributions.wrappers import Clamped

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Clamped",
    "ClippedNormal",
    "Deterministic",
    "Distribution",
    "Draw",
    "Flow",
    "Joint",
    "SquashedNormal",
    "Transformed",
    "WithLatent",
    "concat",
    "detach",
    "reshape",
    "split",
]
