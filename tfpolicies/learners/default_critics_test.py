import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import learners, networks
from tools import suite

_ON_POLICY = {"rollout_steps": 8, "batch_size": 8, "epochs": 1, "xla": False}
_OFF_POLICY = {
    "learning_starts": 8,
    "rollout_steps": 1,
    "batch_size": 4,
    "capacity": 32,
    "xla": False,
}
_LEARNERS = [("PPO", _ON_POLICY), ("TRPO", _ON_POLICY), ("SAC", _OFF_POLICY)]


def setUpModule():
    keras.utils.set_random_seed(0)


class _Jobs(gymnasium.Env):
    """Up to three jobs near 5, padded with -9."""

    observation_space = spaces.Dict(
        jobs=spaces.Dict(features=spaces.Box(-9, 9, (3, 2)), valid=spaces.MultiBinary(3)),
        time=spaces.Box(0, 4, (1,)),
    )
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), -float(action[0] ** 2), self.time == 4, False, {}

    def observe(self):
        valid = self.np_random.integers(2, size=3, dtype=np.int8)
        features = np.where(valid[:, None], 5 + self.np_random.random((3, 2)), -9)
        jobs = {"features": np.float32(features), "valid": valid}
        return {"jobs": jobs, "time": np.float32([self.time])}


def _policy():
    inputs = {"jobs": keras.Input((4,), name="jobs"), "time": keras.Input((1,), name="time")}
    torso = keras.Model(inputs, keras.layers.Dense(4)(keras.ops.hstack(list(inputs.values()))))
    return tfpolicies.ActorPolicy(
        _Jobs.observation_space,
        _Jobs.action_space,
        torso,
        preprocessors={"jobs": networks.SetEncoder(4)},
        normalize=True,
    )


class SetsTest(parameterized.TestCase):
    @parameterized.parameters(_LEARNERS[: 3 if suite.IS_LONG else 1])
    def test_default_critic_ignores_order_and_padding(self, name, settings):
        learner = getattr(learners, name)(_policy(), _Jobs(), **settings)
        critic = learner.critics[1] if name == "SAC" else learner.critic
        before = [each.numpy() for each in critic.trainable_variables]
        learner.learn(16)
        self.assertFalse(np.array_equal(before[0], critic.trainable_variables[0].numpy()))
        a, b, c = [5.1, 5.9], [5.7, 5.2], [5.3, 5.3]
        jobs = {
            "features": np.float32([[a, b, [0, 0]], [[-7, 7], b, a], [a, c, b]]),
            "valid": np.int8([[1, 1, 0], [0, 1, 1], [1, 1, 0]]),
        }
        actions = [np.zeros((3, 1))] if name == "SAC" else []
        values = critic({"jobs": jobs, "time": np.ones((3, 1))}, *actions).numpy()
        self.assertAlmostEqual(values[0], values[1], places=5)
        self.assertNotAlmostEqual(values[0], values[2], places=5)


if __name__ == "__main__":
    absltest.main()
