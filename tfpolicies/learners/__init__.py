"""Small learners, and the parts to write your own from."""

from tfpolicies._core.layers import clone
from tfpolicies._core.training import training_pass
from tfpolicies.environments.mask_wrapper import ActionMaskWrapper
from tfpolicies.learners.checkpoint import load_policy
from tfpolicies.learners.cloning import Cloning
from tfpolicies.learners.collector import Collector
from tfpolicies.learners.evaluation import evaluate, play_episodes
from tfpolicies.learners.formulas import clipped_objective, generalized_advantages, polyak_update
from tfpolicies.learners.learner import Learner
from tfpolicies.learners.optimizer import Optimizer
from tfpolicies.learners.ppo import PPO
from tfpolicies.learners.recipes import for_env
from tfpolicies.learners.sac.learner import SAC
from tfpolicies.learners.scoring import Evaluation
from tfpolicies.learners.settings import Settings
from tfpolicies.learners.trpo import TRPO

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
