"""Imported agents act and score as Stable-Baselines3 recorded; see tools/make_sb3_samples.py."""

import base64
import io
import json
import os
import pathlib
import pickle
import sys
import tempfile
import zipfile
from unittest import mock

import gymnasium
import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from hypothesis import strategies
from numpy.testing import assert_allclose

import tfpolicies
from tfpolicies import learners, testing
from tfpolicies._system import notices, pickles
from tfpolicies.interop import sb3
from tfpolicies.interop.sb3 import archive, features, torch_file, weights
from tfpolicies.specs import Spec
from tools import suite

_DATA = pathlib.Path(__file__).absolute().parent.parent / "testdata" / "sb3"
_AGENTS = sorted(path.stem for path in _DATA.glob("*.npz") if path.stem != "activations")


def _load(name, **options):
    normalizer = _DATA / f"{name}.pkl"
    return sb3.load(_DATA / f"{name}.zip", normalizer if normalizer.exists() else None, **options)


def _recorded(name):
    found = dict(np.load(_DATA / f"{name}.npz"))
    parts = {key.split("/")[-1]: found[key] for key in found if key.startswith("observation")}
    parts |= {key: found[key] for key in found if key == "action_mask"}
    return parts["observation"] if list(parts) == ["observation"] else parts, found


def _greedy(policy, observations, first):
    if not policy.has_memory:
        return policy.actions(observations, deterministic=True)
    state, actions = None, []
    for row, starts in enumerate(first):
        observation = {key: value[row] for key, value in observations.items()}
        action, _, state, _ = policy.act(observation, state, first=starts, deterministic=True)
        actions.append(action)
    return np.stack(actions)


class _Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class _Drift(gymnasium.Env):
    observation_space = spaces.Box(-3, 5, (3,), np.float64)
    action_space = spaces.Box(np.float32([-2, 0.5]), np.float32([1, 4]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-3, 5, 3), {}

    def step(self, action):
        return self.np_random.uniform(-3, 5, 3), float(action[0]), False, False, {}


class AgentsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.enter_context(suite.op_by_op())
        notices.warn_once.cache_clear()

    def test_the_samples_are_found(self):
        self.assertLen(_AGENTS, 16)

    @parameterized.parameters(_AGENTS)
    def test_acts_and_scores_as_recorded_even_after_saving(self, name):
        observations, recorded = _recorded(name)
        policy = _load(name)
        if suite.IS_LONG or name in ("lstm", "qrdqn", "trpo"):  # These have every kind of layer.
            tfpolicies.save(policy, self.folder / "policy.keras")
            policy = tfpolicies.load(self.folder / "policy.keras")
        self.assertNotIn("torch", sys.modules)
        greedy = _greedy(policy, observations, recorded["first"])
        assert_allclose(greedy, recorded["greedy"], rtol=0, atol=1e-5)
        if "values" in recorded:
            assert_allclose(policy.critic(observations), recorded["values"], 1e-5, 1e-5)
        if "log_prob" not in recorded:
            return
        sequence = tfpolicies.TensorDict(observation=observations, first=recorded["first"])[None]
        distribution, _ = policy.unroll(sequence["observation"], first=sequence["first"])
        # Stable-Baselines3 scores a squashed action before it is stretched over the bounds.
        spec = policy.action_spec
        stretch = np.log((spec.high - spec.low) / 2).sum() if recorded["is_squashed"] else 0
        log_probs = distribution.log_prob(recorded["action"][None])[0]
        assert_allclose(log_probs + stretch, recorded["log_prob"], 1e-4, 1e-4)
        if "scale" in recorded:
            scale = np.broadcast_to(distribution.scale, (1, *recorded["scale"].shape))[0]
            assert_allclose(scale, recorded["scale"], 2e-5)

    def test_activations_are_those_of_pytorch(self):
        curves = dict(np.load(_DATA / "activations.npz"))
        points = curves.pop("points")
        for name, expected in curves.items():
            layer = weights.activation_maker(f"torch.nn.modules.activation.{name}")()
            assert_allclose(layer(points), expected, 1e-5, 2e-6, err_msg=name)

    @parameterized.parameters("dqn", "ppo_pixels")
    def test_channels_may_come_first(self, name):
        observations, recorded = _recorded(name)
        policy = _load(name, channels_first=True)
        actions = policy.actions(observations.transpose(0, 3, 1, 2), deterministic=True)
        np.testing.assert_equal(np.array(actions), recorded["greedy"])

    @parameterized.parameters(
        (Spec((4, 4, 4), np.uint8), None, Spec((4, 4, 4), np.uint8)),
        (Spec((8, 8, 12), np.uint8), None, Spec((8, 8, 12), np.uint8)),
        (Spec((3, 8, 9), np.uint8), None, Spec((8, 9, 3), np.uint8)),
        (Spec((3, 8, 9), np.uint8), (8, 9, 3), Spec((8, 9, 3), np.uint8)),
        (Spec((3, 8, 9), low=-5, high=5), (3, 8, 9), Spec((3, 8, 9), np.uint8)),
        (Spec((6,), low=-5, high=5), (2,), Spec((6,), low=-5, high=5)),
    )
    def test_the_space_is_the_environments_own(self, seen, normalized, given):
        mean = np.arange(np.prod(normalized or 1), dtype=float).reshape(normalized or ())
        statistics = normalized and archive.Statistics({None: archive.Moments(1, mean, mean)}, 5, 0)
        agent = mock.Mock(observation={None: seen}, original_shapes={None: normalized})
        found = features.trace_back(agent, statistics, channels_first=False)[None]
        self.assertEqual(found.given, given)
        if normalized == (2,):  # A stack of three frames.
            self.assertEqual(found.moments.mean.tolist(), [0, 1] * 3)

    def test_smaller_statistics_are_a_frames_only_if_the_file_shows_such_a_frame(self):
        self.assertEqual(archive.read_agent(_DATA / "ppo.zip").original_shapes, {None: (3,)})
        frame = archive.Statistics({None: archive.Moments(1, np.ones(1), np.ones(1))}, 5, 0)
        with mock.patch.object(archive, "read_statistics", return_value=frame):
            with self.assertRaisesRegex(ValueError, "normalizer does not fit"):
                _load("ppo")
            with self.assertLogs("tfpolicies") as logs:
                sb3.load(self.changed("ppo", _last_original_obs=np.ones((2, 1))), "frame.pkl")
        self.assertIn("a stack of 3", logs.output[0])

    def test_a_masked_agent_takes_the_wrappers_observations(self):
        env = _Drift()
        env.action_space = spaces.MultiDiscrete([3, 4])
        wrapped = learners.ActionMaskWrapper(env).observation_space
        self.assertEqual(_load("masked").observation_spec, tfpolicies.specs.from_space(wrapped))

    def test_so_does_one_whose_actions_are_flags(self):
        env, policy = _Drift(), _load("masked_flags")
        env.action_space, env.action_masks = spaces.MultiBinary(2), lambda: [0, 1, 1, 0]
        wrapped = learners.ActionMaskWrapper(env)
        mask_spec = tfpolicies.specs.from_space(wrapped.observation_space["action_mask"])
        self.assertEqual(policy.observation_spec["action_mask"], mask_spec)
        observations = _recorded("masked_flags")[0]
        observations["action_mask"][:] = wrapped.reset()[0]["action_mask"]
        self.assertEqual(policy.actions(observations, seed=0).numpy().tolist(), [[1, 0]] * 8)

    def test_the_statistics_go_on_from_the_files(self):
        observations, recorded = _recorded("ppo")
        policy = _load("ppo")
        mean = archive.read_statistics(_DATA / "ppo.pkl").moments[None].mean
        policy.update_normalizer(mean)  # One more row beside 20 shrinks the variance by 5%.
        moved = np.abs(policy.actions(observations, deterministic=True) - recorded["greedy"])
        self.assertBetween(moved.max(), 1e-4, 0.1)

    def test_warns_once_of_gsde(self):
        with self.assertLogs("tfpolicies") as logs:
            _load("tqc"), _load("tqc"), _load("sac")
        self.assertLen(logs.output, 1)
        self.assertIn("gSDE", logs.output[0])

    def test_a_missing_normalizer_is_refused_unless_it_is_waived(self):
        with self.assertRaisesRegex(ValueError, "ppo.zip was trained under VecN.*normalizer=False"):
            sb3.load(_DATA / "ppo")
        mean = archive.read_statistics(_DATA / "ppo.pkl").moments[None].mean
        at_zero = sb3.load(_DATA / "ppo", False).actions(np.zeros(3), deterministic=True)
        assert_allclose(at_zero, _load("ppo").actions(mean, deterministic=True), atol=1e-5)

    @parameterized.parameters(
        (np.float64([[0, 1, 2]]), False),
        (np.float32([[0, 1, 2]]), True),
        (np.float64([[0, -4, 2]]), True),
    )
    def test_an_off_policy_agent_may_show_its_normalizer(self, seen, shows):
        path = self.changed("td3", _last_obs=seen, _last_original_obs=np.ones((1, 3)))
        self.assertEqual(archive.read_agent(path).had_normalizer, shows)

    def test_squashing_without_gsde_is_refused(self):
        with self.assertRaisesRegex(ValueError, "squash_output without gSDE"):
            sb3.load(self.changed("ppo", policy_kwargs={"squash_output": True}), _DATA / "ppo.pkl")

    @parameterized.parameters(
        ("ppo", "", "_orig_mod."),
        ("qrdqn", "", "_orig_mod."),
        ("sac", "actor.", "actor._orig_mod."),
    )
    def test_weights_that_torch_compile_renamed(self, name, old, new):
        plain = archive.read_agent(_DATA / f"{name}.zip").weights
        renamed = {key.replace(old, new, 1): tensor for key, tensor in plain.items()}
        observations, recorded = _recorded(name)
        with mock.patch.object(torch_file, "read", return_value=renamed):
            greedy = _load(name).actions(observations, deterministic=True)
        assert_allclose(greedy, recorded["greedy"], atol=1e-5)

    def test_huge_observations_are_not_clipped(self):
        tensors = archive.read_agent(_DATA / "qrdqn.zip").weights
        found = observations = np.random.default_rng(0).uniform(-9e6, 9e6, (20, 3))
        for index in (0, 2, 4):
            name = f"quantile_net.quantile_net.{index}"
            inputs = np.maximum(found, 0) if index else found
            found = inputs @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]
        values = sb3.load(_DATA / "qrdqn", False).critic(observations)
        assert_allclose(values, found.reshape(20, 3, 4).mean(axis=1), rtol=1e-4, atol=10)

    def test_an_agent_without_statistics_gains_none(self):
        (observations, recorded), policy = _recorded("sac"), _load("sac")
        self.assertEmpty(policy.non_trainable_weights)
        assert_allclose(
            policy.actions(observations, deterministic=True), recorded["greedy"], atol=1e-5
        )

    @parameterized.parameters(
        ("own_extractor.zip", None, "feature extractor is Wide"),
        ("own_activation.zip", None, "activation is .*PReLU"),
        ("ars.zip", None, "policy class is .*ARSPolicy"),
        ("ppo.zip", "trpo.pkl", "normalizer does not fit"),
        ("ppo.zip", "ppo.zip", "cannot be read as a saved VecNormalize"),
        ("ppo.pkl", None, "cannot be read as a Stable-Baselines3 model"),
    )
    def test_refuses_by_name(self, model, normalizer, message):
        with self.assertRaisesRegex(ValueError, message):
            sb3.load(_DATA / model, normalizer and _DATA / normalizer)

    def test_a_missing_file_is_named(self):
        with self.assertRaisesRegex(FileNotFoundError, "none.pkl"):
            sb3.load(_DATA / "ppo.zip", "none.pkl")

    def changed(self, name, **entries):
        """A copy of the agent, with these entries of its data pickled."""
        with zipfile.ZipFile(_DATA / f"{name}.zip") as source:
            data, tensors = json.loads(source.read("data")), source.read("policy.pth")
        for key, value in entries.items():
            data[key] = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
        with zipfile.ZipFile(self.folder / "model.zip", "w") as copy:
            copy.writestr("data", json.dumps(data))
            copy.writestr("policy.pth", tensors)
        return self.folder / "model.zip"

    def test_nothing_in_a_file_is_run(self):
        call = _Call(os.mkdir, str(self.folder / "made"))
        sb3.load(self.changed("td3", policy_kwargs={"optimizer_class": call}))
        (self.folder / "call.pkl").write_bytes(pickle.dumps(call))
        with self.assertRaisesRegex(ValueError, "holds a .*mkdir"):
            sb3.load(_DATA / "td3.zip", self.folder / "call.pkl")
        with self.assertRaisesRegex(ValueError, "not a tensor"):
            stream = io.BytesIO()
            with zipfile.ZipFile(stream, "w") as inner:
                inner.writestr("archive/data.pkl", pickle.dumps({"weight": call}))
            torch_file.read(stream.getvalue(), 1000)
        self.assertFalse((self.folder / "made").exists())

    @parameterized.parameters(
        ("observation_space", spaces.Box(0, 1, (4,)), r"actor.mu.0.weight of shape \(n, 4\)"),
        ("observation_space", spaces.MultiBinary([2**20, 2**20]), "of shape"),
        ("observation_space", spaces.Discrete(3, start=1), "does not start at 0"),
        ("observation_space", spaces.Text(3), "Text is no Box"),
        ("action_space", spaces.Discrete(2), "draws floats"),
    )
    def test_spaces_must_fit_the_weights(self, key, space, message):
        with self.assertRaisesRegex(ValueError, message):
            sb3.load(self.changed("td3", **{key: space}))

    def test_sizes_are_limited(self):
        with mock.patch.object(archive, "MAX_BYTES", 50_000):
            with self.assertRaisesRegex(ValueError, "over 50,000 bytes"):
                _load("dqn")

    def test_a_weight_that_is_not_understood_is_refused(self):
        agent = archive.read_agent(_DATA / "sac.zip")
        agent.weights["actor.latent_pi.1.running_mean"] = np.zeros(5)
        with mock.patch.object(archive, "read_agent", return_value=agent):
            with self.assertRaisesRegex(ValueError, "running_mean is no part"):
                _load("sac")

    @hypothesis.settings(
        max_examples=200 if suite.IS_LONG else 40, deadline=None, derandomize=True, database=None
    )
    @hypothesis.given(strategies.integers(0, 10**6), strategies.binary(max_size=3))
    def test_damage_gives_only_the_errors_that_are_reported(self, place, patch):
        with zipfile.ZipFile(_DATA / "ppo_old.zip") as source:
            data = bytearray(source.read("policy.pth"))
        data[place % len(data) : place % len(data) + 2] = patch
        try:
            tensors = torch_file.read(bytes(data), 10**6)
        except pickles.MALFORMED:
            return
        self.assertLessEqual(sum(each.nbytes for each in tensors.values()), len(data))


@suite.long
class UseTest(parameterized.TestCase):
    @parameterized.parameters(
        ("ppo", learners.PPO, dict(rollout_steps=16, batch_size=16, epochs=1, xla=False)),
        ("tqc", learners.SAC, dict(critic_warmup=12, rollout_steps=4, batch_size=4, xla=False)),
    )
    def test_trains_on(self, name, learner, settings):
        policy = _load(name)
        before = [weight.numpy() for weight in policy.trainable_weights]
        learner(policy, _Drift(), **settings).learn(32)
        for old, new in zip(before, policy.trainable_weights, strict=True):
            self.assertBetween(np.abs(old - new.numpy()).max(), 1e-9, 0.1)

    def test_a_convolutional_agent_exports(self):
        policy = _load("trpo")
        self.assertEqual(policy.observation_spec["camera"], Spec((38, 45, 2), np.uint8))
        testing.check_policy(policy, only=["onnx", "export"])


if __name__ == "__main__":
    absltest.main()
