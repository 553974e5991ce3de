"""Heads: the last layer of a policy, from features to a distribution over one action leaf."""

from tfpolicies.heads.continuous import Beta, Deterministic, Gaussian
from tfpolicies.heads.discrete import Bernoulli, Categorical
from tfpolicies.heads.flow import Flow
from tfpolicies.heads.head import Head
from tfpolicies.heads.log_scale import LogScaleGaussian
from tfpolicies.heads.mixture import Mixture
from tfpolicies.heads.pointer import Pointer
from tfpolicies.heads.ranking import Ranking

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Deterministic",
    "Flow",
    "Gaussian",
    "Head",
    "LogScaleGaussian",
    "Mixture",
    "Pointer",
    "Ranking",
]
