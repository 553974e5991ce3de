import tempfile

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks, values
from tfpolicies.learners import scaling
from tfpolicies.testing import CountingEnv, MemoryEnv
from tools import suite

BOX = spaces.Box(-1, 1, (2,))
OBSERVED = CountingEnv().observation_space
TINY = dict(rollout_steps=16, batch_size=16, epochs=1, xla=False)
FEW = slice(None if suite.IS_LONG else 3)


def actor(action=BOX, head=None, torso=None, observed=OBSERVED, **options):
    return tfpolicies.ActorPolicy(observed, action, torso or networks.MLP((8,)), head, **options)


def latent(encoder_head=None, decoder_head=None, **options):
    space = spaces.Box(-np.inf, np.inf, (2,))
    encoder = actor(space, encoder_head or heads.Gaussian(scale="global"))
    decoder = actor(head=decoder_head, observed={"observation": OBSERVED, "latent": space})
    return tfpolicies.LatentPolicy(encoder, decoder, **options)


class PaysForAction(gymnasium.Wrapper):
    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, float(sum(np.sum(x) for x in tf.nest.flatten(action))), *rest


def env_for(action=BOX):
    return PaysForAction(CountingEnv(5, action_space=action))


def masked_recurrent():
    inner = env_for(spaces.Dict(arm=BOX, grip=spaces.Discrete(3)))
    inner.action_masks = lambda: {"grip": [1, 0, 1]}
    env = learners.ActionMaskWrapper(inner)
    return actor(env.action_space, torso=networks.Recurrent(4), observed=env.observation_space), env


def saturated():
    policy = actor()
    policy.head.dense.bias.assign([12.0, -12.0, 0.0, 0.0])
    return policy, env_for()


def chunked():
    window = gymnasium.vector.utils.batch_space(OBSERVED, 2)
    inner = actor(spaces.Box(-1, 1, (4, 2)), observed=window, normalize=True)
    env = PaysForAction(CountingEnv(6, action_space=BOX))  # A rollout is padded mid-episode.
    return tfpolicies.ChunkedPolicy(tfpolicies.HistoryPolicy(inner), play=3), env


CASES = {
    "chunked": chunked,
    "masked_recurrent": masked_recurrent,
    "saturated": saturated,
    "flow": lambda: (actor(head=heads.Flow(hidden_sizes=(4,))), env_for()),
    "latent": lambda: (latent(hold=2, prior=networks.Prior([()], networks.MLP((4,)))), env_for()),
    "smoothed_vector": lambda: (
        tfpolicies.SmoothedPolicy(actor()),
        gymnasium.vector.SyncVectorEnv([env_for] * 2),
    ),
}


class FormulaTest(parameterized.TestCase):
    @parameterized.parameters(("truncated", 8.0), ("terminated", -1.0))
    def test_time_limit(self, end, expected):
        rollout = {
            name: tf.constant([[name == end], [False]]) for name in ("truncated", "terminated")
        }
        now, later = tf.constant([[2.0], [-50.0]]), tf.constant([[10.0], [0.0]])
        advantages = learners.generalized_advantages(
            tf.ones([2, 1]), now, later, **rollout, gamma=0.9, gae_lambda=0.95
        )
        self.assertAlmostEqual(float(advantages[0, 0]), expected, places=5)

    def test_advantages_at_lambda_one_are_returns_less_values(self):
        rewards, v = np.random.default_rng(0).normal(size=(2, 7, 1)).astype("f")
        never = tf.zeros([6, 1], tf.bool)
        advantages = learners.generalized_advantages(
            rewards[:6], v[:6], v[1:], never, never, 0.9, 1.0
        )
        returns = [np.polyval([v[6, 0], *rewards[t:6, 0][::-1]], 0.9) for t in range(6)]
        np.testing.assert_allclose(advantages[:, 0], returns - v[:6, 0], atol=1e-5)

    def test_two_heads_are_clipped_together(self):
        policy = actor(spaces.Tuple([spaces.Discrete(2)] * 2))
        with tf.GradientTape() as tape:
            joint = policy.distribution([1.0])
            before = sum(float(each) - np.log(1.15) for each in joint.log_prob_parts((0, 1)))
            objective = learners.clipped_objective(
                tf.exp(joint.log_prob((0, 1)) - before), 1.0, 0.2
            )
        self.assertAlmostEqual(float(objective), 1.2, places=6)
        for gradient in tape.gradient(objective, policy.trainable_variables):
            self.assertFalse(np.any(gradient))

    def test_adam_follows_the_paper(self):
        variable = tf.Variable([1.0, -2.0])
        optimizer = learners.Optimizer(keras.optimizers.Adam(0.1, epsilon=0.1), [variable])
        x, m, v = np.array([1.0, -2.0]), 0, 0
        for t in range(1, 5):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(variable**4)
            optimizer.minimize(tape, loss, max_norm=20.0)
            g = 4 * x**3 * min(1, 20 / np.linalg.norm(4 * x**3))
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            x = x - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 0.1)
        np.testing.assert_allclose(variable, x, rtol=1e-4)
        for stored, wanted in zip(optimizer.variables, (4, m, v), strict=True):
            np.testing.assert_allclose(stored, wanted, rtol=1e-4)

    def test_rewards_are_scaled_by_the_deviation_of_the_return(self):
        ended = np.array([[False], [True], [False]])
        rollout = {"reward": np.ones((3, 1), "f"), "terminated": ended, "truncated": ended}
        scale = scaling.RewardScale(0.5, 1)
        scale.update(rollout, lambda rows: rows)
        scaled = scale.normalize(rollout["reward"])
        np.testing.assert_allclose(scaled, 1 / np.std([1, 1.5, 1]), rtol=1e-5)


class LearningTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    def assert_all_move(self, learner, steps=16):
        variables = learner.policy.trainable_variables + learner.critic.trainable_variables
        before = [each.numpy() for each in variables]
        learner.learn(steps)
        for variable, old in zip(variables, before):
            self.assertTrue(np.isfinite(variable.numpy()).all(), variable.path)
            self.assertFalse(np.array_equal(variable.numpy(), old), variable.path)

    @parameterized.named_parameters([*CASES.items()][FEW])
    def test_ppo_starts_at_ratio_one_and_moves_every_weight(self, make):
        learner = learners.PPO(*make(), **{**TINY, "batch_size": 32}, entropy_cost=0.01)
        self.assert_all_move(learner)
        self.assertLess(abs(learner.history[-1]["kl"]), 1e-6)

    @parameterized.parameters(["flow", "latent", "masked_recurrent"][: 3 if suite.IS_LONG else 1])
    def test_trpo_stays_in_its_trust_region(self, name):
        learner = learners.TRPO(*CASES[name](), **TINY)
        self.assert_all_move(learner)
        self.assertEqual(learner.history[-1]["accepted"], 1)
        self.assertBetween(learner.history[-1]["kl"], 1e-5, 0.01)

    @parameterized.parameters(suite.cases([True], [False]))
    def test_only_a_policy_that_came_trained_keeps_its_statistics(self, is_trained):
        def learner():
            policy = actor(observed=spaces.Box(-99, 99, (1,)))
            policy.update_normalizer(np.float32([[50], [70]]))
            for weight in policy.trainable_weights if is_trained else ():
                weight.assign_add(np.full(weight.shape, 0.1))
            shown = lambda _: np.float32([3])
            env = gymnasium.wrappers.TransformObservation(env_for(), shown, policy.observation_spec)
            return learners.PPO(policy, env, **TINY)

        def fed_rows(model):
            return next(x.numpy() for x in model.weights if x.name == "count")

        first, resumed = learner().learn(16), learner()
        with tempfile.TemporaryDirectory() as folder:
            first.save(f"{folder}/checkpoint.zip")
            resumed.restore(f"{folder}/checkpoint.zip")
        resumed.learn(16)
        self.assertEqual(fed_rows(resumed.policy), 2 if is_trained else 34)
        self.assertEqual(fed_rows(resumed.critic), 32)

    @suite.long
    def test_ppo_improves_the_actions_that_a_chunk_plays(self):
        policy, env = chunked()
        learners.PPO(policy, env, rollout_steps=256, batch_size=64, learning_rate=3e-3).learn(4000)
        self.assertGreater(learners.evaluate(policy, env, 1)[0], 10)  # Of 12 at most.

    def test_short_minibatch_with_equal_advantages(self):
        env = CountingEnv(1)
        learner = learners.PPO(
            actor(env.action_space), env, rollout_steps=9, batch_size=4, xla=False
        )
        learner.learn(9)
        self.assertTrue(np.isfinite(list(learner.history[-1].values())).all())
        self.assertTrue(all(np.isfinite(each).all() for each in learner.policy.get_weights()))

    def test_trpo_reports_a_rejected_step_and_keeps_the_weights(self):
        env = gymnasium.wrappers.TransformReward(CountingEnv(1), lambda _: 0.0)
        learner = learners.TRPO(actor(env.action_space), env, **TINY)
        before = [each.numpy() for each in learner.policy.trainable_weights]
        learner.learn(16)
        self.assertEqual(learner.history[-1]["accepted"], 0)
        np.testing.assert_equal([each.numpy() for each in learner.policy.trainable_weights], before)

    @suite.long
    def test_recurrent_ppo_remembers(self):
        env = MemoryEnv(delay=2)
        policy = actor(
            env.action_space, torso=networks.Recurrent(16), observed=env.observation_space
        )
        learners.PPO(
            policy, env, rollout_steps=384, batch_size=64, learning_rate=3e-3, epochs=4
        ).learn(6000)
        self.assertEqual(learners.evaluate(policy, env, 20).mean(), 1.0)

    def test_a_torso_that_xla_and_litert_refuse_still_trains(self):
        class InPython(keras.layers.Layer):
            def call(self, x):
                return tf.ensure_shape(tf.numpy_function(np.cos, [x], x.dtype), x.shape)

        with self.assertLogs("tfpolicies", "WARNING") as logs:
            self.assert_all_move(
                learners.PPO(actor(torso=InPython()), env_for(), rollout_steps=16, epochs=1)
            )
        self.assertIn("without XLA", str(logs.output))

    @suite.long
    def test_a_frozen_deterministic_decoder_is_fine(self):
        policy = latent(decoder_head=heads.Deterministic())
        policy.decoder.trainable = False
        self.assert_all_move(learners.PPO(policy, env_for(), **TINY, sequence_length=1))

    @parameterized.parameters(
        ("Deterministic head", lambda: actor(head=heads.Deterministic()), {}),
        ("Deterministic head", lambda: latent(heads.Deterministic()), {}),
        ("mode='sample'", lambda: latent(mode="mean"), {}),
        ("no weights", lambda: tfpolicies.UniformPolicy(OBSERVED, BOX), {}),
        ("only a LatentPolicy", actor, {"kl_cost": 0.1}),
        ("sequence_length: expected a positive", actor, {"sequence_length": 0}),
        ("gamma: expected a number from 0 to 1", actor, {"gamma": 1.5}),
        ("epochs: expected a whole number", actor, {"epochs": 1.5}),
        ("Did you mean learning_rate", actor, {"learningrate": 1}),
    )
    def test_refusals(self, message, make, settings):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            learners.PPO(make(), env_for(), **settings)

    def test_trpo_refuses_a_shared_torso(self):
        policy = actor()
        with self.assertRaisesRegex(ValueError, "trust region"):
            learners.TRPO(policy, env_for(), critic=values.StateValue(OBSERVED, policy.torso))


if __name__ == "__main__":
    absltest.main()
