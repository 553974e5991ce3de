"""How the learners' default settings follow from the task. The manual gives the reasons.

Each function returns only what differs from the defaults in the learner's class of settings.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from tfpolicies._system import compat
from tfpolicies.networks import encodings, trunk
from tfpolicies.policies.policy import Policy
from tfpolicies.policies.q_policy import QPolicy
from tfpolicies.specs import Nest, Spec

Defaults = dict[str, Any]

# These depend on the number of environments, so a resume with another number fits them anew.
FITTED_TO_ROWS = ("rollout_steps", "updates", "batch_size")

_ROLLOUT, _PICTURE_ROLLOUT, _SHORTEST_ROLLOUT = 2048, 1024, 8
_BATCH, _MOST_BATCHES = 256, 32
_SAC_ROUND = 32
_MOST_FEW_DIMENSIONS = 6
_FIRST_UPDATE, _LATEST_FIRST_UPDATE, _LATEST_ON_EMBEDDINGS = 500, 5000, 1000
_CRITIC_WARMUP = 3000
_MOST_CHANGED_CHOICES = 0.01  # The share of a trained Q-policy's greedy ones, in one update.

# Convolutions cost milliseconds a row on a CPU, so each row is used fewer times.
_PPO_FOR_PICTURES: Defaults = {"gamma": 0.99, "epochs": 3, "learning_rate": 3e-4}
# A fresh critic's advantages are mostly noise, which a good policy must not follow far.
_PPO_FOR_TRAINED: Defaults = {"learning_rate": 3e-4, "target_kl": 0.005, "entropy_cost": 0.0}
# Exploration in many dimensions costs much reward, and a sum of several rewards would count it.
_SAC_FOR_MANY_DIMENSIONS: Defaults = {"n_step": 1, "target_pessimism": 0.8, "actor_pessimism": 0.0}
_SHORTEST_SUM, _LONGEST_SUM = 3, 8
_EMBEDDING_WIDTH = 128
# Normalised values reach about 5, and critics on embeddings count them in fiftieths.
_NORMALIZED_UNIT = 0.02
_SAC_ON_EMBEDDINGS: Defaults = {
    "n_step": None,
    "actor_pessimism": None,
    "tau": 0.02,
    "weight_decay": 0.0,
    "dynamics_cost": 0.0,
    "priority_exponent": 0.4,
    "importance_exponent": 0.0,
}
# Discrete choices must stay open, and a sum of several rewards would count those that explore.
_SAC_FOR_CHOICES: Defaults = {"temperature": 0.1, "log_barrier": 0.1, "n_step": 1}
# Steps towards another goal say little about this one, and sparse rewards have no scale to measure.
_SAC_FOR_GOALS: Defaults = {
    "gamma": 0.98,
    "n_step": 1,
    "recency": 0.0,
    "normalize_rewards": False,
    "temperature": 0.1,
    "tau": 0.02,
}
# Rows that came from elsewhere need not follow each other, and the first may be the best.
_SAC_FOR_A_GIVEN_POOL: Defaults = {"n_step": 1, "recency": 0.0, "priority_exponent": 0.0}


class Situation(NamedTuple):
    """What the defaults depend on.

    Attributes:
        num_envs: The environments on each worker; 0 without any.
        dimensions: How many continuous numbers an action has.
        has_choices: Whether any part of the action is discrete.
        has_pictures: Whether the observation has one.
        is_trained: Whether the policy has learned before this learner was made.
        has_q_values: Whether its logits are action values.
    """

    num_envs: int
    dimensions: int
    has_choices: bool
    has_pictures: bool
    is_trained: bool
    has_q_values: bool = False

    @classmethod
    def of(cls, policy: Policy, num_envs: int) -> Situation:
        actions = [spec for spec in tree.flatten(policy.action_spec) if spec.size]
        return cls(
            num_envs,
            dimensions=_dimensions(actions),
            has_choices=not all(spec.is_continuous for spec in actions),
            has_pictures=has_pictures(policy.observation_spec),
            is_trained=trunk.is_trained(policy),
            has_q_values=any(isinstance(each, QPolicy) for each in compat.all_layers(policy)),
        )


def gpus() -> list[tf.config.PhysicalDevice]:
    """Those that TensorFlow may use. It trains on the first."""
    return tf.config.get_visible_devices("GPU")


def suits_xla(policy: Policy, is_small: bool = True) -> bool:
    """Whether to compile updates with XLA.

    On a CPU it saves the overhead of small operations, and runs convolutions slowly. On a GPU,
    TensorFlow without it has no kernel to gather uint8, and picks each minibatch on the host.
    """
    has_grids = any(map(is_large_grid, tree.flatten(policy.observation_spec)))
    return bool(gpus()) or (is_small and not has_grids)


def is_large_grid(spec: Spec) -> bool:
    """Whether the leaf is a picture, or as large as a small one."""
    return spec.kind == "box" and len(spec.shape) > 1 and spec.size > 256


def has_pictures(observed: Nest) -> bool:
    """Whether a policy would, by default, put any of the observation through a `ConvNet`."""
    chosen = (encodings.choose(spec, "auto", normalize=True) for spec in tree.flatten(observed))
    return "image" in chosen


def has_many_dimensions(actions: Nest) -> bool:
    """Whether an action has so many continuous numbers that exploring must be gentler."""
    return _dimensions(actions) > _MOST_FEW_DIMENSIONS


def shared(rollout: int, num_envs: int, shortest: int = _SHORTEST_ROLLOUT) -> int:
    """Each environment's part of a rollout of so many steps in all."""
    return max(rollout // num_envs, shortest)


def on_policy(situation: Situation, given: Mapping[str, Any]) -> Defaults:
    """For TRPO, and the start of PPO's."""
    steps = shared(_PICTURE_ROLLOUT if situation.has_pictures else _ROLLOUT, situation.num_envs)
    rows = given.get("rollout_steps", steps) * situation.num_envs
    return {"rollout_steps": steps, "batch_size": max(_BATCH, rows // _MOST_BATCHES)}


def ppo(situation: Situation, given: Mapping[str, Any]) -> Defaults:
    """For PPO, beside the settings that the user has `given`."""
    defaults = on_policy(situation, given)
    defaults |= {"entropy_cost": 0.01} if situation.has_choices else {}
    defaults |= _PPO_FOR_PICTURES if situation.has_pictures else {}
    # A Q-network's logits lie so close that a tiny KL can change all its greedy choices.
    is_watched = situation.is_trained and situation.has_q_values and "target_kl" not in given
    defaults["most_changed_choices"] = _MOST_CHANGED_CHOICES if is_watched else 0
    # A second ConvNet would double the work, but a fresh critic would spoil a trained one.
    defaults["shares_torso"] = situation.has_pictures and not situation.is_trained
    return defaults | (_PPO_FOR_TRAINED if situation.is_trained else {})


def sac(situation: Situation, given: Mapping[str, Any], has_own_pool: bool) -> Defaults:
    """For SAC, beside the settings that the user has `given`."""
    defaults = _rounds(situation, given) | _start(situation, given)
    is_many = situation.dimensions > _MOST_FEW_DIMENSIONS
    if given.get("embedding_width"):
        defaults |= {**_SAC_ON_EMBEDDINGS, "huber_threshold": value_unit(given)}
        defaults |= {"target_pessimism": None} if is_many else {}
    elif is_many:
        defaults |= _SAC_FOR_MANY_DIMENSIONS
    if situation.dimensions:
        defaults["target_entropy"] = -situation.dimensions / (1 if is_many else 2)
    defaults |= _SAC_FOR_CHOICES if situation.has_choices else {}
    defaults |= _SAC_FOR_GOALS if given.get("hindsight") else {}
    defaults |= _SAC_FOR_A_GIVEN_POOL if has_own_pool else {}
    # The dynamics' loss is weighed against values of about 1, and needs a critic of actions.
    if not (situation.dimensions and {**defaults, **given}.get("normalize_rewards", True)):
        defaults["dynamics_cost"] = 0.0
    return defaults


def embedding_width(policy: Policy, observed: Nest, given: Mapping[str, Any]) -> int:
    """That of SAC's own critics, beside the settings `given`; 0 where plain ones suit better."""
    situation = Situation.of(policy, 0)
    is_odd = situation.has_choices or has_pictures(observed) or policy.has_memory
    # They take longer to reach the values' size than a warm start waits.
    is_warm = situation.is_trained or given.get("critic_warmup")
    wants_plain = given.get("hindsight") or given.get("dynamics_cost")
    suits = given.get("normalize_rewards", True) and not (is_odd or is_warm or wants_plain)
    return given.get("embedding_width", _EMBEDDING_WIDTH if suits else 0)


def steps_to_a_fall(actions: Nest) -> int:
    """The rewards in SAC's targets where episodes terminate often.

    With more dimensions, each has less effect on the next state, so the critics look further.
    """
    return min(max(_dimensions(actions) // 2, _SHORTEST_SUM), _LONGEST_SUM)


def value_unit(given: Mapping[str, Any]) -> float:
    """What critics on embeddings count in, and the least error that raises a row's priority."""
    is_normalized = given.get("normalize_rewards", not given.get("hindsight"))
    return _NORMALIZED_UNIT if is_normalized else 1.0


def _rounds(situation: Situation, given: Mapping[str, Any]) -> Defaults:
    """An update for each step, in rounds that are long enough for XLA to pay."""
    if not situation.num_envs or "updates" in given:
        return {"rollout_steps": 1, "updates": 1}
    steps = given.get("rollout_steps", shared(_SAC_ROUND, situation.num_envs, shortest=1))
    rows = steps * situation.num_envs
    # An even number holds whole cycles of the actor's delay.
    return {"rollout_steps": steps, "updates": rows + rows % 2 if rows > 1 else 1}


def _start(situation: Situation, given: Mapping[str, Any]) -> Defaults:
    """When the critics and the actor start to learn."""
    if situation.is_trained:  # Fresh critics would ruin it, so they first learn its values.
        warmup = given.get("learning_starts", 0) + _CRITIC_WARMUP
        return {"learning_starts": 0, "critic_warmup": warmup}
    if given.get("critic_warmup"):
        return {"learning_starts": 0}
    length = given.get("decay_steps")
    latest = _LATEST_ON_EMBEDDINGS if given.get("embedding_width") else _LATEST_FIRST_UPDATE
    return {"learning_starts": min(length // 10, latest) if length else _FIRST_UPDATE}


def _dimensions(actions: Nest) -> int:
    continuous = [spec for spec in tree.flatten(actions) if spec.is_continuous]
    return sum(int((spec.low < spec.high).sum()) for spec in continuous)
