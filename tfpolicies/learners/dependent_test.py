"""Each learner solves a task whose best amount depends on the target that was drawn."""

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

from tfpolicies import ActorPolicy, ReplayPool, heads, learners, networks, values
from tfpolicies.learners import critic_inputs
from tools import suite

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
    @suite.long
    @parameterized.parameters(
        (learners.PPO, 1024, dict(rollout_steps=128, learning_rate=3e-3, entropy_cost=0.01)),
        (learners.TRPO, 1024, dict(rollout_steps=128, max_kl=0.05)),
        (
            learners.SAC,
            400,
            suite.PLAIN_SAC
            | dict(batch_size=32, learning_rate=3e-3, temperature=0.1, learn_temperature=False),
        ),
    )
    def test_it_learns(self, kind, steps, settings):
        keras.utils.set_random_seed(0)
        env = _Matching()
        policy = ActorPolicy(
            env.observation_space, env.action_space, networks.MLP((8,), "tanh"),
            depends_on={"amount": ["target"]},
        )  # fmt: skip
        before = [each.numpy() for each in policy.trainable_weights]
        kind(policy, env, **settings).learn(steps)
        rewarded = {"target": [0, 1], "amount": [1, 2]}
        self.assertGreater(np.sum(policy.distribution(env.reset()[0]).prob(rewarded)), 0.85)
        for old, new in zip(before, policy.trainable_weights, strict=True):
            self.assertFalse(np.array_equal(old, new.numpy()), new.path)

    def test_the_default_critic_ignores_the_order_and_the_padding_of_a_table(self):
        jobs = spaces.Dict(features=spaces.Box(0, 1, (3, 1)), valid=spaces.MultiBinary(3))
        policy = ActorPolicy(
            {"jobs": jobs, "limits": {"amount": spaces.Box(0, np.inf, (3, 2))}},
            {"job": spaces.Discrete(3), "amount": spaces.Box(0, 9, ())},
            head={"job": heads.Pointer()}, preprocessors={"jobs": networks.SetEncoder(8)},
            depends_on={"amount": ["job"]}, bounds_key="limits",
        )  # fmt: skip
        critic = values.StateValue(policy.observation_spec, **critic_inputs.critic_options(policy))
        first, second = critic(
            {
                "jobs": {
                    "features": [[[1], [0.5], [0]], [[0], [0.5], [1]]],
                    "valid": [[1, 1, 0], [0, 1, 1]],
                },
                "limits": {"amount": [[[0, 1], [2, 3], [0, 0]], [[1e30, 1e30], [2, 3], [0, 1]]]},
            }
        )
        np.testing.assert_allclose(first, second, atol=1e-5)

    def test_sac_refuses_bounds_from_the_observation(self):
        policy = ActorPolicy(
            {"limits": spaces.Box(0, 1, (2, 1))}, spaces.Box(0, 1, (1,)), bounds_key="limits"
        )
        pool = ReplayPool.for_transitions(policy.observation_spec, policy.action_spec, 10)
        with self.assertRaisesRegex(ValueError, "bounds from the observation"):
            learners.SAC(policy, pool=pool)


if __name__ == "__main__":
    absltest.main()
