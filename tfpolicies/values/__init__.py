"""Critics, on the same encoders as policies, and what is computed from their values."""

from tfpolicies.values.critics import ActionValue, DiscreteActionValues, SharedValue, StateValue
from tfpolicies.values.functions import deterministic_policy_loss, dueling, soft_value

__all__ = [
    "ActionValue",
    "DiscreteActionValues",
    "SharedValue",
    "StateValue",
    "deterministic_policy_loss",
    "dueling",
    "soft_value",
]
