import pathlib
import tempfile
from unittest import mock

import gymnasium
import keras
import numpy as np
import scipy.special
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import learners, networks, testing, values
from tfpolicies.learners.sac import embeddings
from tools import suite

OBSERVED, ACTIONS = spaces.Box(-9, 9, (3,)), spaces.Box(10, 30, (2,))


def on_pendulum(unit=1.0, **settings):
    keras.utils.set_random_seed(0)
    env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda r: r * unit)
    policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.MLP((3,)))
    small = dict(embedding_width=4, batch_size=8, learning_starts=2, rollout_steps=2, xla=False)
    return learners.SAC(policy, env, **small | settings)


def variables(learner):
    groups = learner.checkpoint_variables()
    return np.concatenate([np.ravel(each) for name in sorted(groups) for each in groups[name]])


def elu(x):
    return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))


def through(layers, x):
    for index, layer in enumerate(layers):
        kernel, bias = layer.get_weights()
        x = (elu(x) if index else x) @ kernel + bias
    return x


def of_unit_size(x):
    return x / np.abs(x).mean(axis=1, keepdims=True)


class EmbeddingsTest(parameterized.TestCase):
    def test_values_and_errors_follow_the_formulas_also_from_a_file(self):
        reader = values.ActionValue(OBSERVED, ACTIONS, networks.MLP(()), normalize=False)
        first = embeddings.EmbeddedValue.on(reader, 5, unit=0.25)
        second, embedder, random = first.twin(), first.embedder, np.random.default_rng(0)
        observed, following = random.normal(size=(2, 7, 3)).astype(np.float32)
        actions = random.uniform(10, 30, (7, 2)).astype(np.float32)
        row = np.hstack([observed, actions / 10 - 2])
        state, wanted = (of_unit_size(through(embedder._state, x)) for x in (observed, following))
        predicted = through(embedder._successor, np.hstack([state, row[:, 3:]]))
        hidden = of_unit_size(through(second._direct, row)) @ second._from_direct.get_weights()[0]
        hidden += through([second._from_embeddings], np.hstack([state, predicted]))
        expected = 0.25 * through(second._joined, elu(hidden))[:, 0]

        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "critic.keras")
        tfpolicies.save(second, path)
        with suite.op_by_op():
            ours = first.values_of([first, second], observed, actions)
            np.testing.assert_allclose(ours[1], expected, atol=1e-6)
            np.testing.assert_allclose(
                tfpolicies.load(path)(observed, actions), expected, atol=1e-6
            )
            self.assertFalse(np.allclose(*ours))
            errors = embedder.errors(*(first.encode(x, actions) for x in (observed, following)))
        np.testing.assert_allclose(errors, np.square(predicted - wanted).mean(axis=1), rtol=1e-5)

    def test_the_frozen_copies_only_follow_and_a_run_resumes_exactly(self):
        learner = on_pendulum(learning_rate=0.05, actor_delay=1, updates=1, tau=0.5).learn(4)
        parts = learner._embedder, learner.critics[1].embedder, learner.target_critics[1].embedder
        before = [each.get_weights()[0] for each in parts]
        learner.learn(2)
        trained, frozen, target = (each.get_weights()[0] for each in parts)
        self.assertGreater(np.abs(trained - before[0]).max(), 0.01)
        np.testing.assert_allclose(frozen, before[1] + 0.004 * (trained - before[1]), atol=1e-7)
        np.testing.assert_allclose(target, (before[2] + frozen) / 2, atol=1e-7)

        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        learner.save(path)
        expected = variables(learner.learn(12))
        np.testing.assert_array_equal(variables(learner.restore(path).learn(12)), expected)

    @suite.long
    def test_the_rewards_unit_changes_nothing_and_a_new_learner_resumes_under_xla(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        learner = on_pendulum(xla=True, rollout_steps=4).learn(20)
        learner.save(path)
        expected = variables(learner.learn(20))
        resumed = on_pendulum(xla=True, rollout_steps=4).restore(path).learn(20)
        np.testing.assert_array_equal(variables(resumed), expected)
        for unit in (1024.0, 1 / 1024):
            other = on_pendulum(unit, xla=True, rollout_steps=4).learn(40)
            np.testing.assert_allclose(variables(other), expected, rtol=1e-3, atol=1e-4)

    def test_the_loss_is_huber_s_and_a_priority_has_a_floor(self):
        one, choice, rewards = spaces.Box(-1, 1, (1,)), spaces.Discrete(2), np.array([0.25, -8.0])
        pool = tfpolicies.ReplayPool.for_transitions(one, choice, 2)
        rows = dict(observation=[[0.0]] * 2, next_observation=[[0.0]] * 2, action=[1, 1])
        pool.add_samples(rows | dict(reward=rewards, terminated=[1, 1], truncated=[0, 0]))
        learner = learners.SAC(
            tfpolicies.ActorPolicy(one, choice, networks.MLP(()), normalize=False), pool=pool,
            critic=values.DiscreteActionValues(one, choice, networks.MLP(()), normalize=False),
            **suite.PLAIN_SAC | dict(batch_size=4000, xla=False), huber_threshold=0.5,
            priority_exponent=0.5,
        ).learn(1)  # fmt: skip
        expected = scipy.special.huber(0.5, rewards).mean() / 0.5
        self.assertAlmostEqual(learner.history[0]["critic_loss"], expected, delta=0.2)
        drawn = pool.random_batch(100, 0, prioritized=True)
        np.testing.assert_allclose(drawn["weight"], 2.5 / np.where(drawn["row_id"], 4, 1))

    @parameterized.parameters((500, 0.125, [1, 1]), (502, 0.5, [0.8, 0]))
    def test_frequent_terminations_bring_sums_and_pessimism(self, steps, discount, pessimism):
        settings = dict(learning_starts=1000, gamma=0.5, target_pessimism=None)
        learner, resumed = on_pendulum(**settings), on_pendulum(**settings)
        rollout = learner.collect(steps)
        rollout["terminated"][-1] = True
        learner._store(rollout)
        learner.save(path := pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "x"))
        for each in (learner, resumed.restore(path)):
            each._update = mock.Mock(side_effect=StopIteration)
            self.assertRaises(StopIteration, each._sample_and_update, False, 0.0)
            rows, *_, found, _ = each._update.call_args.args
            self.assertEqual(np.median(rows["discount"]), discount)
            np.testing.assert_allclose(found, pessimism)

    @parameterized.parameters((6, 3), (10, 5), (40, 8))
    def test_more_dimensions_bring_longer_sums(self, dimensions, rewards):
        env = gymnasium.wrappers.TransformAction(
            gymnasium.make("Pendulum-v1"), lambda each: each[:1], spaces.Box(-1, 1, (dimensions,))
        )
        learner = learners.for_env(env, embedding_width=2, n_step=None, gamma=0.5)
        rollout = learner.collect(100)
        rollout["terminated"][-1] = True
        learner._store(rollout)
        rows, _ = learner._sampler().draw(1, dimensions, np.random.default_rng(0))
        self.assertEqual(np.median(rows["discount"]), 0.5**rewards)

    def test_what_embeddings_cannot_serve_is_refused(self):
        with self.assertRaisesRegex(ValueError, "dynamics_cost: it is for plain critics"):
            on_pendulum(dynamics_cost=0.1)
        env = gymnasium.make("Pendulum-v1")
        critic = values.ActionValue(env.observation_space, env.action_space, networks.MLP(()))
        with self.assertRaisesRegex(ValueError, "embedding_width: the critic that is given has 0"):
            on_pendulum(critic=critic)
        with self.assertRaisesRegex(ValueError, "embedding_width: it needs continuous actions"):
            learners.for_env(testing.BitFlipEnv(), algo="sac", hindsight=None, embedding_width=4)

    def test_a_torso_for_a_given_policy_s_critics_makes_them_plain(self):
        env = gymnasium.make("MountainCarContinuous-v0")
        policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.MLP(()))
        critic = learners.for_env(env, policy=policy, hidden_sizes=[7]).critics[0]
        self.assertEqual(critic.embedding_size, 7)
        with self.assertRaisesRegex(ValueError, "hidden_sizes: it is for plain critics"):
            learners.for_env(env, policy=policy, hidden_sizes=[7], embedding_width=4)

    def test_they_are_the_default_from_python_and_from_the_factory(self):
        env = gymnasium.make("MountainCarContinuous-v0")
        made = learners.for_env(env)
        own = learners.SAC(tfpolicies.ActorPolicy(env.observation_space, env.action_space), env)
        for learner in (made, own):
            self.assertIsInstance(learner.critics[1], embeddings.EmbeddedValue)
            settings = learner.settings
            self.assertEqual((settings.embedding_width, settings.dynamics_cost), (128, 0))
            self.assertTrue(settings.priority_exponent and settings.recency)


if __name__ == "__main__":
    absltest.main()
