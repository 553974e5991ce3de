"""Small learners, and the parts to write your own from."""

from tfpolicies._core.layers import clone
from tfpolicies._core.training import training_pass
from tfpolicies.environments.mask_wrapper import ActionMaskWrapper
from tfpolicies.learners.checkpoint import load_policy
from tfpolicies.learners.cloning.learner import Cloning
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.evaluation import Evaluation, evaluate, play_episodes
from tfpolicies.learners.factory import for_env
from tfpolicies.learners.formulas import clipped_objective, generalized_advantages, polyak_update
from tfpolicies.learners.from_logs.value_fitting import ValueFitting
from tfpolicies.learners.learner import Learner
from tfpolicies.learners.on_policy.ppo import PPO
from tfpolicies.learners.on_policy.trpo import TRPO
from tfpolicies.learners.optimizer import Optimizer
from tfpolicies.learners.sac.learner import SAC
from tfpolicies.learners.settings import Settings

__all__ = [
    "PPO",
    "SAC",
    "TRPO",
    "ActionMaskWrapper",
    "Cloning",
    "Collector",
    "Evaluation",
    "Learner",
    "Optimizer",
    "Settings",
    "ValueFitting",
    "clipped_objective",
    "clone",
    "evaluate",
    "for_env",
    "generalized_advantages",
    "load_policy",
    "play_episodes",
    "polyak_update",
    "training_pass",
]
