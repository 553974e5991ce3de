"""Keras networks that turn observations into features."""

from tfpolicies.networks import saver_names  # noqa: F401  Policy files name its layer.
from tfpolicies.networks.feedforward import MLP, ConvNet
from tfpolicies.networks.prior import Prior
from tfpolicies.networks.recurrent import Recurrent
from tfpolicies.networks.sets import SetEncoder

__all__ = ["MLP", "ConvNet", "Prior", "Recurrent", "SetEncoder"]
