"""Cloning finds the distribution that the logs were drawn from."""

import pathlib
import tempfile

import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal
from scipy import stats

import tfpolicies
from tfpolicies import ActorPolicy, heads, learners, networks

_X, _FORCE = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 3, (1,))
_FAST = dict(learning_rate=0.02, decay_steps=400, batch_size=128)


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
        policy = _actor(
            spaces.Box(0, 2000, (1,)), spaces.Box(-np.inf, np.inf, (1,)), normalize=True
        )
        logs = {"observation": 1000 + self.x, "action": self.random.normal(2 * self.x, 0.3)}
        seen = []
        learner = learners.Cloning(policy, logs, held_out=0.5, **_FAST)
        learner.learn(400, callbacks=[lambda _, row: seen.append(row["held_out_loss"])])
        self.assertLen(seen, 4)
        assert_allclose(seen[-1], stats.norm(0, 0.3).entropy(), atol=0.06)
        assert_allclose(policy.actions([1000.5], deterministic=True), 1, atol=0.06)

    @parameterized.parameters(
        heads.Gaussian, heads.Deterministic, lambda: heads.Gaussian(squash=False)
    )
    def test_actions_on_a_bound_do_not_drag_the_rest(self, head):
        wanted = np.clip(1 + 4 * self.x, -1, 3)
        action = np.clip(self.random.normal(1 + 4 * self.x, 0.3), -1, 3)
        policy = _actor(_X, _FORCE, head(), networks.MLP((32, 32)))
        learners.Cloning(policy, {"observation": self.x, "action": action}).learn(3000)
        self.assertLess(np.abs(policy.actions(self.x, deterministic=True) - wanted).mean(), 0.08)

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

        logs["action"]["tool"] = [0, 1]
        with self.assertRaisesRegex(ValueError, "row 1 .*the mask or the bounds"):
            learners.Cloning(policy, logs)

    def test_a_mixture_keeps_two_modes(self):
        action = self.random.normal(self.random.choice([0, 2], (2000, 1)), 0.1)
        policy = _actor(_X, _FORCE, heads.Mixture(2))
        learners.Cloning(policy, {"observation": self.x, "action": action}, **_FAST).learn(400)
        drawn = policy.actions(self.x, seed=0).numpy()
        assert_allclose([np.mean(np.abs(drawn - mode) < 0.3) for mode in (0, 2)], 0.5, atol=0.06)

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
            policy = _actor(_X, _FORCE, torso=keras.Sequential([*layers, keras.layers.Dense(4)]))
            return learners.Cloning(
                policy, {"observation": self.x + 1000, "action": self.x}, xla=False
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
