"""Each learner solves a task whose best amount depends on the target that was drawn."""

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

from tfpolicies import ActorPolicy, ReplayPool, learners, networks

_TABLE = np.int8([[1, 1, 0], [0, 1, 1]])


class _Matching(gymnasium.Env):
    """Target 0 pays for amount 1, and target 1 for amount 2."""

    observation_space = spaces.Dict(action_mask=spaces.Dict(amount=spaces.MultiBinary([2, 3])))
    action_space = spaces.Dict(target=spaces.Discrete(2), amount=spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        return {"action_mask": {"amount": _TABLE}}, {}

    def step(self, action):
        if not _TABLE[action["target"], action["amount"]]:
            raise ValueError(f"{action} is illegal.")
        return self.reset()[0], float(action["amount"] == action["target"] + 1), True, False, {}


class DependentTest(parameterized.TestCase):
    @parameterized.parameters(
        (learners.PPO, 1024, dict(rollout_steps=128, learning_rate=3e-3, entropy_cost=0.01)),
        (learners.TRPO, 1024, dict(rollout_steps=128, max_kl=0.05)),
        (
            learners.SAC,
            400,
            dict(batch_size=32, learning_rate=3e-3, temperature=0.1, learn_temperature=False),
        ),
    )
    def test_it_learns(self, kind, steps, settings):
        keras.utils.set_random_seed(0)
        env = _Matching()
        policy = ActorPolicy(
            env.observation_space, env.action_space, networks.MLP((8,), "tanh"),
            depends_on={"amount": ["target"]},
        )  # fmt: skip
        before = policy.get_weights()
        kind(policy, env, **settings).learn(steps)
        rewarded = {"target": [0, 1], "amount": [1, 2]}
        self.assertGreater(np.sum(policy.distribution(env.reset()[0]).prob(rewarded)), 0.85)
        for old, new in zip(before, policy.weights, strict=True):
            self.assertFalse(np.array_equal(old, new.numpy()), new.path)

    def test_sac_refuses_bounds_from_the_observation(self):
        policy = ActorPolicy(
            {"limits": spaces.Box(0, 1, (2, 1))}, spaces.Box(0, 1, (1,)), bounds_key="limits"
        )
        pool = ReplayPool.for_transitions(policy.observation_spec, policy.action_spec, 10)
        with self.assertRaisesRegex(ValueError, "bounds from the observation"):
            learners.SAC(policy, pool=pool)


if __name__ == "__main__":
    absltest.main()
