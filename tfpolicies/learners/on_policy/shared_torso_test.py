"""A critic on the policy's own torso, and acting on pictures while training."""

import pathlib
import tempfile

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks, values
from tfpolicies.runtimes.compiled import TrainingActor
from tools import suite

_SMALL = {"rollout_steps": 8, "batch_size": 8, "epochs": 1, "xla": False}


class _Corners(gymnasium.Env):
    """Naming the bright corner of a noisy picture pays 1."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.time = float(action == self.corner), self.time + 1
        return self.observe(), reward, self.time == 10, False, {}

    def observe(self):
        self.corner = self.np_random.integers(4)
        picture = self.np_random.integers(64, size=(36, 36, 1), dtype=np.uint8)
        row, column = 27 * (self.corner // 2), 27 * (self.corner % 2)
        picture[row : row + 9, column : column + 9] = 255
        return picture


class _TwoEmbeddings(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.acting, self.judging, self.calls = keras.layers.Dense(3), keras.layers.Dense(2), 0

    def call(self, features):
        self.calls += 1
        return {"act": self.acting(features), "judge": self.judging(features)}


def _policy(reader=None):
    reader = reader or networks.ConvNet([(2, 6, 6)], 4)
    given = _Corners.observation_space, _Corners.action_space
    return tfpolicies.ActorPolicy(*given, networks.MLP(()), preprocessors=reader)


class SharedValueTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def test_one_pass_gives_the_distribution_and_the_values_of_a_named_embedding(self):
        torso, box = _TwoEmbeddings(), spaces.Box(-1, 1, (2,))
        policy = tfpolicies.ActorPolicy(box, box, torso, heads.Gaussian(embedding="act"))
        critic = values.SharedValue(policy, "judge")
        rows = np.random.default_rng(0).uniform(-1, 1, (3, 5, 2)).astype(np.float32)
        before = torso.calls
        with suite.op_by_op():
            distribution, found = critic.distribution_and_values(rows)
        self.assertEqual(torso.calls, before + 1)
        kernel, bias = (x.numpy() for x in critic.trainable_weights if x.shape[-1] == 1)
        np.testing.assert_allclose(found, (torso.judging(rows) @ kernel + bias)[..., 0], atol=1e-6)
        np.testing.assert_allclose(critic(rows), found, atol=1e-6)
        np.testing.assert_allclose(distribution.log_prob(rows), policy.log_probs(rows, rows), 1e-5)

    @parameterized.parameters(suite.cases([False], [True]))
    def test_ppo_makes_the_update_that_two_passes_make(self, has_memory):
        class TwoPasses(learners.PPO):
            def _forward(self, batch):
                return self._distribution(batch), self._value_loss(batch)[0], 0.0

        def trained(kind):
            keras.utils.set_random_seed(0)
            env = gymnasium.make("CartPole-v1")
            torso = networks.Recurrent(3) if has_memory else networks.MLP((3,))
            policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, torso)
            critic, optimizer = values.SharedValue(policy), keras.optimizers.SGD(0.1)
            start = [each.numpy() for each in critic.trainable_weights]
            kind(
                policy,
                env,
                critic=critic,
                optimizer=optimizer,
                target_kl=None,
                value_cost=9,
                **_SMALL,
            ).learn(8)
            return np.concatenate([a - b for a, b in zip(critic.trainable_weights, start)], None)

        step = trained(learners.PPO)
        self.assertGreater(np.abs(step).max(), 1e-3)
        np.testing.assert_allclose(step, trained(TwoPasses), atol=1e-6)

    def test_it_is_saved_with_its_policy(self):
        critic, rows = values.SharedValue(_policy()), np.stack([_Corners().reset(seed=0)[0]])
        tfpolicies.save(critic, self.folder / "critic.keras")
        loaded = tfpolicies.load(self.folder / "critic.keras")
        np.testing.assert_array_equal(loaded(rows), critic(rows))
        self.assertLen(loaded.weights, len(loaded.policy.weights) + 2)

    def test_it_is_the_default_only_for_a_new_plain_policy_on_pictures(self):
        def shares(policy, kind=learners.PPO):
            return isinstance(kind(policy, _Corners()).critic, values.SharedValue)

        trained = _policy()
        trained.set_weights([each + 0.1 for each in trained.get_weights()])
        self.assertTrue(shares(_policy()))
        self.assertFalse(shares(trained))
        frozen, pretrained = (networks.ConvNet([(2, 6, 6)], 4, trainable=x) for x in (False, True))
        pretrained(np.zeros((1, 36, 36, 1), np.float32))
        pretrained.set_weights([each + 0.1 for each in pretrained.get_weights()])
        self.assertFalse(shares(_policy(frozen)) or shares(_policy(pretrained)))
        self.assertFalse(shares(_policy(), learners.TRPO))
        self.assertFalse(shares(tfpolicies.PolicyWrapper(_policy())))
        self.assertIsInstance(learners.for_env(_Corners()).critic, values.SharedValue)
        apart = learners.for_env(_Corners(), shares_torso=False)
        self.assertNotIsInstance(apart.critic, values.SharedValue)

    def test_what_cannot_share_is_refused(self):
        policy = _policy()
        with self.assertRaisesRegex(TypeError, "neither wrapped nor subclassed"):
            values.SharedValue(tfpolicies.PolicyWrapper(policy))
        with self.assertRaisesRegex(ValueError, "trust region"):
            learners.TRPO(policy, _Corners(), critic=values.SharedValue(policy))
        with self.assertRaisesRegex(ValueError, "only one of the two"):
            learners.for_env(_Corners(), shares_torso=True, critic=values.SharedValue(policy))
        with self.assertRaisesRegex(ValueError, "got another's"):
            learners.PPO(policy, _Corners(), critic=values.SharedValue(_policy()))

    def test_a_run_that_began_with_its_own_critic_keeps_it(self):
        trained = _policy()
        trained.set_weights([each + 0.1 for each in trained.get_weights()])
        first = learners.PPO(trained, _Corners(), **_SMALL)
        first.save(self.folder / "run.zip")
        second = learners.PPO(_policy(), _Corners(), **_SMALL).restore(self.folder / "run.zip")
        self.assertNotIsInstance(second.critic, values.SharedValue)
        for ours, theirs in zip(*(x.learn(8).critic.get_weights() for x in (first, second))):
            np.testing.assert_array_equal(ours, theirs)

    @suite.long
    def test_the_default_learns_from_pictures(self):
        learner = learners.for_env([_Corners() for _ in range(8)], steps=20_000).learn(20_000)
        self.assertGreater(learner.history[-1]["return"], 9)


class TrainingActorTest(absltest.TestCase):
    def test_many_pixels_go_through_a_graph_that_is_a_snapshot_until_refreshed(self):
        policy = _policy()
        rows = np.random.default_rng(0).integers(256, size=(20, 36, 36, 1), dtype=np.uint8)
        actor, before = TrainingActor(policy, 20), policy.act(rows, seed=1).log_prob
        self.assertFalse(actor.uses_litert)
        policy.set_weights([each + 0.1 * np.sin(each * 99) for each in policy.get_weights()])
        np.testing.assert_allclose(actor.act(rows, seed=1).log_prob, before, atol=1e-6)
        actor.refresh()
        after = policy.act(rows, seed=1).log_prob
        self.assertGreater(np.abs(after - before).max(), 1e-3)
        np.testing.assert_allclose(actor.act(rows, seed=1).log_prob, after, atol=1e-6)


if __name__ == "__main__":
    absltest.main()
