"""Leaves whose dtype misleads: float pixels, uint8 codes, and numbers too large for float32."""

import pathlib
import tempfile

import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose

import tfpolicies
from tfpolicies import heads, learners, networks, values
from tfpolicies._core import configs
from tfpolicies.learners import critic_inputs
from tfpolicies.learners.sac import soft_values
from tools import suite

ACTION = spaces.Box(-1, 1, (2,))
PIXELS, BYTES = (spaces.Box(0, 255, (9, 8, 3), dtype) for dtype in (np.float32, np.uint8))
CODES = spaces.Box(0, 255, (4,), np.uint8)


def actor(observation_space, action_space=ACTION, **options):
    return tfpolicies.ActorPolicy(observation_space, action_space, networks.MLP((4,)), **options)


def shake(model):
    random = np.random.default_rng(0)
    for weight in model.trainable_variables:
        weight.assign(random.normal(0, 0.1, weight.shape))
    return model


def greedy(policy, observations):
    return policy.actions(observations, deterministic=True)


def shapes(model):
    return [tuple(weight.shape) for weight in model.weights]


def latent(space, **options):
    encoder = actor(space, head=heads.Gaussian(scale="global"), observation_keys=["x"])
    decoder = actor({"observation": space, "latent": ACTION}, observation_keys=["latent"])
    return tfpolicies.LatentPolicy(
        encoder, decoder, prior=networks.Prior(["eye"], networks.MLP((4,)), **options)
    )


class EncodingsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.random = np.random.default_rng(0)

    @parameterized.parameters(("default", 0, 255), ("image", -0.25, 0.25))
    def test_float_pixels_act_as_uint8_ones_do(self, encoding, low, high):
        policy = shake(actor(spaces.Box(low, high, PIXELS.shape), encodings=encoding))
        images = self.random.integers(256, size=(3, *PIXELS.shape))
        wanted = greedy(shake(actor(BYTES)), images)
        assert_allclose(greedy(policy, low + images / 255 * (high - low)), wanted, atol=1e-5)

    def test_float_pixels_are_an_image_unless_the_user_says_otherwise(self):
        def has_convolution(model):
            return (3, 3, 3, 16) in shapes(model)

        space, scaling = {"eye": PIXELS, "x": ACTION}, keras.layers.Rescaling(1 / 255)
        self.assertTrue(has_convolution(values.StateValue(space, encodings={"x": "raw"})))
        for options in (
            {"encodings": None},
            {"encodings": {"eye": "dtype"}},
            {"torso": scaling},
            {"preprocessors": {"eye": scaling}},
        ):
            self.assertFalse(has_convolution(values.StateValue(space, **options)), options)

    @parameterized.parameters(
        {"normalize": True, "encodings": "numbers"},
        {"normalize": True, "encodings": "auto"},
        {"normalize": True},
        {"normalize": "auto"},
    )
    def test_uint8_codes_are_normalised_as_floats_are(self, **options):
        policy, twin = actor(CODES, **options), actor(spaces.Box(0, 10, (4,)))
        codes = self.random.integers(11, size=(50, 4))
        for each in (policy, twin):
            each.update_normalizer(codes)
            shake(each)
        assert_allclose(greedy(policy, codes), greedy(twin, codes), atol=1e-5)

    @parameterized.parameters(1e6, 1e14)
    def test_large_numbers_reach_a_user_s_own_scaling(self, unit):
        critic = values.StateValue(spaces.Box(0, np.inf, (1,)), keras.layers.Rescaling(1 / unit))
        critic.set_weights([np.ones((1, 1)), np.zeros(1)])
        assert_allclose(critic(unit * np.c_[[0.5, 2, 9]]), [0.5, 2, 9], 1e-6)

    @parameterized.parameters(
        (spaces.Box(1.7e9, 1.7e9 + 60, (1,), np.float64), "observation: .*float32.*offset"),
        (spaces.Box(2e16, 9e16, (1,)), "observation: .*all its values would look the same"),
    )
    def test_bounds_within_which_nothing_would_differ(self, space, message):
        with self.assertRaisesRegex(ValueError, message):
            actor(space, normalize=False)
        config = actor(spaces.Box(0, 1, (1,)), normalize=False).get_config()
        stored = {**config, "observation_space": configs.encode(space)}
        self.assertEqual(tfpolicies.ActorPolicy.from_config(stored).observation_spec.low, space.low)

    def test_ordinary_leaves_get_no_warning(self):
        space = {
            "board": spaces.Box(0, 1, (8, 8, 2)),
            "codes": CODES,
            "free": spaces.Box(-np.inf, np.inf, (3,), np.float64),
            "id": spaces.Box(-(2**63), 2**63 - 1, (1,), np.int64),
        }
        with self.assertNoLogs("tfpolicies", "WARNING"):
            free = self.random.normal((1e3, 1e3, 1e4), (1, 1e-9, 0.005), (99, 3))
            actor(space).update_normalizer({**dict.fromkeys(space), "free": free})

    @parameterized.parameters((np.float64, 1), (np.int64, 1), (np.float32, 20))
    def test_times_that_float32_cannot_tell_apart(self, dtype, rows_at_once):
        policy = actor({"a": spaces.Box(0, 4e9, (1,)), "time": spaces.Box(0, 4e9, (1,), dtype)})
        with self.assertRaisesRegex(ValueError, "observation/time: .*float32.*offset"):
            for times in (1.7e9 + np.arange(0, 60, 3)).reshape(-1, rows_at_once, 1):
                before = policy.get_weights()
                policy.update_normalizer({"a": times - 1.7e9, "time": times})
        np.testing.assert_equal(policy.get_weights(), before)

    @suite.long
    def test_it_is_saved_beside_preprocessors(self):
        space = {"eye": PIXELS, "x": ACTION}

        def options():
            return {"encodings": {"eye": "image"}, "preprocessors": {"x": keras.layers.Dense(2)}}

        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "model.keras")
        for model in (
            actor(space, **options()),
            values.ActionValue(space, ACTION, **options()),
            latent(space, encodings={"eye": "image"}),
        ):
            self.assertIn((3, 3, 3, 16), shapes(model))
            tfpolicies.save(shake(model), path)
            np.testing.assert_equal(tfpolicies.load(path).get_weights(), model.get_weights())

    def test_default_critics_follow_the_policy(self):
        space = {"codes": CODES, "eye": PIXELS, "x": ACTION}
        options = {"normalize": True, "encodings": {"codes": "numbers", "eye": "image"}}
        smoothed = tfpolicies.SmoothedPolicy(actor(space, normalize=True, encodings="auto"))
        discrete = actor(space, spaces.Discrete(2), **options)
        for policy, wanted in (
            (smoothed, values.ActionValue(space, ACTION, **options)),
            (discrete, values.DiscreteActionValues(space, spaces.Discrete(2), **options)),
        ):
            critic = soft_values.for_policy(policy, None).default_critic(None)
            self.assertEqual(shapes(critic), shapes(wanted))
        found = critic_inputs.critic_options(latent(space, encodings={"eye": "raw"}))
        self.assertEqual(found["encodings"][("eye",)], "raw")

    @suite.long
    def test_sac_trains_on_float_pixels(self):
        pool = tfpolicies.ReplayPool.for_transitions(PIXELS, ACTION, 8)
        rows = {name: np.zeros((8, *spec.shape), spec.dtype) for name, spec in pool.fields.items()}
        rows["observation"] = self.random.uniform(0, 255, rows["observation"].shape)
        pool.add_samples(rows)
        sac = learners.SAC(actor(PIXELS, encodings="image"), pool=pool, batch_size=4, xla=False)
        kernel = next(w for w in sac.critics[1].weights if len(w.shape) == 4)
        before = kernel.numpy()
        sac.learn(1)
        self.assertFalse(np.array_equal(kernel.numpy(), before))

    @parameterized.parameters(
        ("pixels", ValueError, "expected one of .*'pixels'"),
        (["x"], TypeError, "or a dict"),
        ({"y": "image"}, ValueError, "encodings: 'y' is not in"),
        ({"x": "image"}, ValueError, "2 to 4 axes.*observation/x"),
        ({"n": "numbers"}, ValueError, "expected a Box.*observation/n"),
    )
    def test_bad_encodings(self, encodings, kind, message):
        with self.assertRaisesRegex(kind, message):
            actor({"x": ACTION, "n": spaces.Discrete(2)}, encodings=encodings)


if __name__ == "__main__":
    absltest.main()
