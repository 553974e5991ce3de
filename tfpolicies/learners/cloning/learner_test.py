"""Cloning finds the distribution that the logs were drawn from."""

import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal
from scipy import stats

import tfpolicies
from tfpolicies import ActorPolicy, distributions, heads, learners, networks
from tfpolicies.learners.cloning import loss
from tools import suite

_X, _FORCE = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 3, (1,))
_FAST = dict(learning_rate=0.02, decay_steps=400, batch_size=128, xla=False)
_OTHER_HEADS = (
    *((kind, 0, 512) for kind in (heads.Beta, heads.Deterministic, heads.Flow, heads.Gaussian)),
    (heads.Mixture, -np.inf, np.inf),
    (heads.Deterministic, 0, np.inf),
    (heads.Gaussian, -1e4, 1e4),
)


def _actor(observation, action, head=None, torso=None, **options):
    keras.utils.set_random_seed(0)
    return ActorPolicy(observation, action, torso or networks.MLP((16,), "tanh"), head, **options)


class CloningTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)
        self.random = np.random.default_rng(0)
        self.x = self.random.uniform(-1, 1, (2000, 1))

    def test_the_held_out_loss_is_the_entropy_of_the_logs(self):
        policy = _actor(spaces.Box(0, 2000, (1,)), spaces.Box(-np.inf, np.inf, (1,)))
        logs = {"observation": 1000 + self.x, "action": self.random.normal(2 * self.x, 0.3)}
        seen = []
        learner = learners.Cloning(policy, logs, held_out=0.5, **_FAST)
        learner.learn(400, callbacks=[lambda _, row: seen.append(row["held_out_loss"])])
        self.assertLen(seen, 4)
        assert_allclose(seen[-1], stats.norm(0, 0.3).entropy(), atol=0.06)
        assert_allclose(policy.actions([1000.5], deterministic=True), 1, atol=0.06)

    @parameterized.parameters(
        (lambda: heads.Gaussian(squash=False), 0, 512),
        *(_OTHER_HEADS if suite.IS_LONG else ()),
    )
    def test_raw_units_and_a_sensor_that_was_constant(self, head, low, high):
        seen = np.c_[self.random.uniform(50, 460, (2000, 2)), np.full(2000, 0.7)]
        wanted = seen[:, :2].mean(axis=1, keepdims=True)
        action = spaces.Box(low, high, (1,))
        policy = _actor(spaces.Box(0, 512, (3,)), action, head(), networks.MLP((64, 64)))
        logs = {"observation": seen, "action": self.random.normal(wanted, 3)}
        learners.Cloning(policy, logs, xla=False).learn(1000 if suite.IS_LONG else 300)
        found = policy.actions(np.add(seen, [0, 0, 0.001]), deterministic=True)
        self.assertLess(np.abs(found - wanted).mean(), 3)

    def test_an_action_that_is_always_on_its_bound_has_no_tiny_unit(self):
        logs = {"observation": self.x, "action": np.full((2000, 1), 3.0)}
        learner = learners.Cloning(_actor(_X, _FORCE), logs, xla=False).learn(1)
        self.assertLess(learner.history[-1]["loss"], 100)

    def test_only_the_default_rate_falls(self):
        def rate_after(steps, **settings):
            policy, logs = (
                _actor(*[spaces.Box(-1, 1, (1,))] * 2),
                {"observation": self.x, "action": self.x / 2},
            )
            learner = learners.Cloning(policy, logs, xla=False, **settings)
            learner.steps = steps - 1
            return float(learner.learn(1)._optimizer.keras_optimizer.learning_rate)

        found = [rate_after(400), rate_after(10**6), rate_after(400, learning_rate=1e-3)]
        assert_allclose(found, [5e-4, 2e-4, 1e-3], 1e-6)

    @parameterized.parameters(("observation", 1e10), ("action", 1e6))
    def test_one_wild_row_does_no_harm(self, name, value):
        seen, free = self.random.normal(size=(200, 1)), spaces.Box(-np.inf, np.inf, (1,))
        logs = {"observation": seen.copy(), "action": np.tanh(seen)}
        logs[name][5] = value
        policy = tfpolicies.ActorPolicy(free, free, networks.MLP((32,)), normalize=False)
        learners.Cloning(policy, logs, held_out=0, batch_size=32, xla=False).learn(400)
        error = policy.actions(seen, deterministic=True) - np.tanh(seen)
        self.assertLess(np.median(np.abs(error)), 0.15)

    def test_every_row_pulls_on_its_mean_alike(self):
        loc, scale = tf.Variable(np.zeros((2, 1), np.float32)), tf.constant([[0.5], [1.0]])
        with tf.GradientTape() as tape:
            normal = distributions.SquashedNormal(loc, scale, -np.inf, np.inf)
            plain, balanced = loss.losses(
                normal, tf.ones([2, 1]), tf.zeros([2, 1]), 0.005, has_latent=False, balances=True
            )
        assert_allclose(plain, -stats.norm(0, [0.5, 1]).logpdf(1), 1e-5)
        assert_allclose(tape.gradient(balanced, loc), -1 / np.mean([0.25, 1]), 0.02)

    @suite.long
    def test_a_common_easy_state_does_not_crowd_out_the_rest(self):
        x = np.r_[self.random.normal(0, 1e-3, (1900, 1)), self.x[:100]]
        policy = _actor(_X, _FORCE, torso=networks.MLP((64, 64)))
        learners.Cloning(policy, {"observation": x, "action": 1 + np.sin(5 * x)}).learn(2000)
        found = policy.actions(x[-100:], deterministic=True)
        self.assertLess(np.abs(found - 1 - np.sin(5 * x[-100:])).mean(), 0.1)

    def test_a_trained_policy_keeps_its_raw_inputs_and_its_head(self):
        policy = _actor(spaces.Box(0, 2000, (1,)), spaces.Box(-np.inf, np.inf, (1,)))
        policy.head.dense.kernel.assign(np.full((16, 2), 0.1))
        logs = {"observation": 1000 + self.x, "action": 300 * self.x}
        before = policy.actions([1000], deterministic=True)
        learners.Cloning(policy, logs, learning_rate=1e-9, xla=False).learn(1)
        assert_allclose(policy.actions([1000], deterministic=True), before, 1e-5)

    def test_logs_from_which_a_part_could_not_learn(self):
        def latent(space):
            decoder = _actor(spaces.Dict(observation=_X, latent=space), _FORCE)
            return tfpolicies.LatentPolicy(_actor(_X, space), decoder)

        logs = {"observation": self.x[:4], "action": self.x[:4]}
        for policy, message in (
            (_actor(_X, _FORCE, torso=networks.Recurrent(2)), "memory could not learn"),
            (latent(_X), "with_mode"),
            (latent(spaces.Discrete(2)).with_mode("mean"), "discrete latent cannot learn"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                learners.Cloning(policy, logs)

    @suite.long
    @parameterized.parameters(
        heads.Gaussian, heads.Deterministic, lambda: heads.Gaussian(squash=False)
    )
    def test_actions_on_a_bound_do_not_drag_the_rest(self, head):
        wanted = np.clip(1 + 4 * self.x, -1, 3)
        action = np.clip(self.random.normal(1 + 4 * self.x, 0.3), -1, 3)
        policy = _actor(_X, _FORCE, head(), networks.MLP((32, 32)))
        learners.Cloning(policy, {"observation": self.x, "action": action}).learn(3000)
        self.assertLess(np.abs(policy.actions(self.x, deterministic=True) - wanted).mean(), 0.08)

    @suite.long
    def test_weights_masks_and_bounds_from_the_observation(self):
        observed = spaces.Dict(
            action_mask=spaces.Dict(tool=spaces.MultiBinary(3)),
            limits=spaces.Dict(force=spaces.Box(-1, 3, (2, 1))),
        )
        action = spaces.Dict(force=_FORCE, tool=spaces.Discrete(3))
        policy = _actor(observed, action, bounds_key="limits", depends_on={"force": ["tool"]})
        row = {"action_mask": {"tool": np.array([1, 0, 1])}, "limits": {"force": np.c_[[0, 2.0]]}}
        rows = keras.tree.map_structure(lambda x: np.array([x, x]), row)
        logs = {"observation": rows, "action": {"force": [[0.0], [2.0]], "tool": [0, 2]}}
        learners.Cloning(policy, logs, weights=[1, 3], held_out=0, **_FAST).learn(400)
        drawn = policy.distribution(row).sample(2000, seed=0)
        self.assertAlmostEqual(np.mean(drawn["tool"] == 2), 0.75, delta=0.04)
        assert_allclose(
            np.mean(np.abs(drawn["force"][:, 0] - np.float32(drawn["tool"]))), 0, atol=0.03
        )

    def test_an_action_that_the_mask_rules_out(self):
        policy = _actor({"action_mask": spaces.MultiBinary(2)}, spaces.Discrete(2))
        logs = {"observation": {"action_mask": np.array([[1, 0], [1, 0]])}, "action": [0, 1]}
        with self.assertRaisesRegex(ValueError, "row 1 .*the mask or the bounds"):
            learners.Cloning(policy, logs)

    @suite.long
    def test_a_mixture_keeps_two_modes(self):
        action = self.random.normal(self.random.choice([0, 2], (2000, 1)), 0.1)
        policy = _actor(_X, _FORCE, heads.Mixture(2))
        learners.Cloning(policy, {"observation": self.x, "action": action}, **_FAST).learn(400)
        drawn = policy.actions(self.x, seed=0).numpy()
        assert_allclose([np.mean(np.abs(drawn - mode) < 0.3) for mode in (0, 2)], 0.5, atol=0.06)

    @suite.long
    def test_memory_learns_from_episodes_of_any_length(self):
        lengths, cues = self.random.integers(2, 6, 200), self.random.integers(2, size=200)
        first = np.concatenate([np.arange(length) == 0 for length in lengths])
        action = np.repeat(cues, lengths)
        logs = {
            "observation": (first * (2.0 * action - 1))[:, None],
            "action": action,
            "first": first,
        }
        policy = _actor(_X, spaces.Discrete(2), torso=networks.Recurrent(8))
        learner = learners.Cloning(policy, logs, **_FAST).learn(100)
        self.assertLess(learner.history[-1]["held_out_loss"], 0.05)

    @suite.long
    def test_a_latent_policy_learns_from_logged_latents(self):
        option = spaces.Discrete(2)
        decoder = _actor(spaces.Dict(observation=_X, latent=option), spaces.Discrete(2))
        policy = tfpolicies.LatentPolicy(_actor(_X, option), decoder)
        info = keras.tree.map_structure(np.array, policy.act(self.x).info)
        info["latent"] = latent = 1 * (self.x[:, 0] > 0)
        learners.Cloning(
            policy, {"observation": self.x, "action": 1 - latent, "info": info}, **_FAST
        ).learn(100)
        step = policy.act([[-0.5], [0.5]], deterministic=True)
        assert_equal(np.array([step.info["latent"], step.action]), [[0, 1], [1, 0]])

    def test_training_mode_and_exact_resume(self):
        def learner():
            layers = (
                keras.layers.BatchNormalization(momentum=0.5),
                keras.layers.Dropout(0.2, seed=1),
            )
            torso = keras.Sequential([*layers, keras.layers.Dense(4)])
            policy = _actor(_X, _FORCE, torso=torso, normalize=False)
            return learners.Cloning(
                policy, {"observation": self.x + 1000, "action": self.x / 100}, xla=False
            )

        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        whole = learner().learn(10, directory=folder).learn(10)
        resumed = learner().restore(folder / "checkpoint.zip").learn(10)
        assert_equal(resumed.policy.get_weights(), whole.policy.get_weights())
        assert_allclose(whole.policy.torso.layers[0].moving_mean, 1000, atol=0.2)
        self.assertIn("held_out_loss", (folder / "metrics.csv").read_text())

    @parameterized.parameters(
        ({"weights": [1, 2]}, "one for each of 3 rows"),
        ({"weights": [1, -1, 1]}, "row 1 .*weight from 0 up"),
        ({"weights": [0, 0, 0]}, "has the weight 0"),
        ({"held_out": 1}, "held_out: expected"),
        ({"action": [[0], [0], [3.5]]}, "row 2 .*expected action within"),
    )
    def test_mistakes(self, options, message):
        options = dict(options)
        logs = {"observation": np.zeros((3, 1)), "action": options.pop("action", np.zeros((3, 1)))}
        with self.assertRaisesRegex(ValueError, message):
            learners.Cloning(_actor(_X, _FORCE), logs, **options)


if __name__ == "__main__":
    absltest.main()
