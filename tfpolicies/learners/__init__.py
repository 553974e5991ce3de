"""Small learners that share one collector, one logger and one checkpointer."""

from tfpolicies.learners.collector import Collector
from tfpolicies.learners.evaluation import evaluate
from tfpolicies.learners.learner import Learner
from tfpolicies.learners.ppo import PPO
from tfpolicies.learners.sac import SAC
from tfpolicies.learners.trpo import TRPO
from tfpolicies.mask_wrapper import ActionMaskWrapper

__all__ = ["PPO", "SAC", "TRPO", "ActionMaskWrapper", "Collector", "Learner", "evaluate"]
