"""TF-Agents' traced `action` for the same network. Needs TF_USE_LEGACY_KERAS=1."""

from typing import Any

import numpy as np
import tensorflow as tf
import worker
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.policies.actor_policy import ActorPolicy
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import time_step
from tf_agents.utils import common


def act() -> Any:
    observed, action = tf.TensorSpec([17]), BoundedTensorSpec([6], tf.float32, -1, 1)
    network = ActorDistributionNetwork(
        observed,
        action,
        fc_layer_params=(256, 256),
        continuous_projection_net=TanhNormalProjectionNetwork,
    )
    traced = common.function(
        ActorPolicy(time_step.time_step_spec(observed), action, network).action
    )
    step = time_step.restart(tf.constant(np.ones((1, 17), np.float32)), batch_size=1)
    return worker.repeated(lambda: traced(step).action.numpy(), 100)


worker.serve({"act": act})
