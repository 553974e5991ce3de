import math

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks, values
from tfpolicies.testing import CountingEnv, GoalTrackingEnv
from tools import suite

BOX = spaces.Box(-1, 1, (2,))
QUICK = suite.PLAIN_SAC | dict(
    batch_size=32, learning_starts=20, learning_rate=1e-2, rollout_steps=4, updates=4
)


def actor(env, head=None, torso=None, **options):
    torso = torso or networks.MLP((16,))
    return tfpolicies.ActorPolicy(env.observation_space, env.action_space, torso, head, **options)


def critic(env, count=None):
    if count is None:
        return values.ActionValue(env.observation_space, env.action_space, networks.MLP((32,)))
    return values.DiscreteActionValues(
        env.observation_space,
        spaces.Discrete(count),
        networks.MLP((32,)),
        mask_key=None,
        normalize=False,
    )


class Bandit(gymnasium.Wrapper):
    def __init__(self, action_space, pay):
        super().__init__(CountingEnv(1, action_space=action_space))
        self.pay = pay

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, float(self.pay(action)), *rest


class SacTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    @parameterized.parameters(
        [(True, 1, 2.0), (False, 3, 1.5), (False, 1, 1.5)][: 2 + suite.IS_LONG]
    )
    def test_values_bootstrap_only_through_a_time_limit(self, truncate, n_step, expected):
        # Every step pays 1 and gamma is 1/2. With the count hidden, Q is its mean return.
        env = CountingEnv(2, truncate=truncate, action_space=spaces.Discrete(1))
        if truncate:
            env = gymnasium.wrappers.TransformObservation(env, np.ones_like, env.observation_space)
        learner = learners.SAC(
            actor(env),
            env,
            critic=critic(env, 1),
            **QUICK | dict(gamma=0.5, tau=0.2, n_step=n_step),
        ).learn(400)
        first, _ = env.reset()
        self.assertAlmostEqual(float(learner.critics[0](first)[0]), expected, delta=0.05)

    @suite.long
    def test_finds_the_best_continuous_action(self):
        env = Bandit(spaces.Box(0, 10, (1,)), lambda action: -abs(action[0] - 7))
        learner = learners.SAC(actor(env), env, critic=critic(env), **QUICK).learn(600)
        self.assertAlmostEqual(
            float(learner.policy.actions([0.0], deterministic=True)[0]), 7, delta=0.5
        )

    @suite.long
    def test_discrete_policy_is_the_softmax_of_its_rewards(self):
        env = Bandit(spaces.MultiDiscrete([2, 3], start=[1, -1]), lambda a: a[0] * a[1] / 2)
        learner = learners.SAC(
            actor(env), env, critic=critic(env, 6), **QUICK, learn_temperature=False
        )
        learner.learn(400)
        every = np.array([[a, b] for a in (1, 2) for b in (-1, 0, 1)])
        np.testing.assert_allclose(learner.critics[0]([0.0]), every.prod(1) / 2, atol=0.05)
        # The best product of independent choices, by coordinate ascent.
        pay, first = (every.prod(1) / 2).reshape(2, 3), np.ones(2) / 2
        for _ in range(50):
            second = np.exp(first @ pay) / np.exp(first @ pay).sum()
            first = np.exp(pay @ second) / np.exp(pay @ second).sum()
        probs = learner.policy.distribution([0.0]).prob(every)
        np.testing.assert_allclose(probs, np.outer(first, second).ravel(), atol=0.03)

    @suite.long
    def test_entropy_target_with_one_legal_action(self):
        inner = CountingEnv(action_space=spaces.MultiDiscrete([2, 5]))
        inner.action_masks = lambda: [1, 0, 0, 0, 0, 1, 0]
        env = learners.ActionMaskWrapper(inner)
        learner = learners.SAC(actor(env), env, critic=critic(env, 10), **QUICK).learn(200)
        self.assertTrue(0 < learner.target_entropy < math.log(10))
        self.assertAlmostEqual(learner.temperature, 1.0, places=3)
        self.assertTrue((learner.pool.last_n_batch(200)["action"] == [0, 3]).all())

    def test_a_final_observation_may_allow_nothing(self):
        inner = CountingEnv(2)
        inner.action_masks = lambda: [inner._time < 2] * 2
        env = learners.ActionMaskWrapper(inner)
        learner = learners.SAC(actor(env), env, critic=critic(env, 2), **QUICK, xla=False).learn(40)
        self.assertTrue(np.isfinite(learner.history[-1]["critic_loss"]))

    @suite.long
    def test_smoothed_flow_on_nested_observations_in_a_vector_environment(self):
        env = GoalTrackingEnv()
        policy = tfpolicies.SmoothedPolicy(
            actor(env, heads.Flow(hidden_sizes=(4,)), normalize=True)
        )
        before = [each.numpy() for each in policy.trainable_weights]
        vector = gymnasium.vector.SyncVectorEnv([GoalTrackingEnv] * 2)
        learner = learners.SAC(policy, vector, **QUICK | dict(updates=1, n_step=2)).learn(120)
        for weight, old in zip(policy.trainable_weights, before):
            self.assertFalse(np.array_equal(weight.numpy(), old), weight.path)
        self.assertLen(learner.pool, 118)  # Each environment spent one step on resetting.
        self.assertFalse(np.allclose(*(each.trainable_weights[0] for each in learner.critics)))

    @parameterized.parameters(
        ("Deterministic head", BOX, {"head": heads.Deterministic()}),
        ("biased for a ClippedNormal", BOX, {"head": heads.Gaussian(squash=False)}),
        ("at most 256", spaces.Tuple([BOX, spaces.MultiBinary(9)]), {}),
        ("at most 4096", spaces.MultiBinary(13), {}),
    )
    def test_refusals(self, message, action_space, options):
        env = CountingEnv(action_space=action_space)
        with self.assertRaisesRegex(ValueError, message):
            learners.SAC(actor(env, **options), env)

    def test_refuses_a_critic_of_other_actions(self):
        env = CountingEnv()
        with self.assertRaisesRegex(ValueError, "critic: expected the actions"):
            learners.SAC(actor(env), env, critic=critic(env, 3))


if __name__ == "__main__":
    absltest.main()
