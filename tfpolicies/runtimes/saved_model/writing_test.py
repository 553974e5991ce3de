import itertools
import os
import pathlib
import shutil
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized
from gymnasium import spaces
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

import tfpolicies
from tfpolicies import distributions, networks, serving
from tfpolicies.specs import Spec
from tools import suite

_TRACES = itertools.count()
_SIGNATURES = ("serving_default", "sample", "log_prob", "rescore", "probabilities", "tempered")


class _Doubler(tfpolicies.Policy):
    """A policy simple enough to check by hand, with `hook` applied to its action."""

    def __init__(self, hook=tf.identity, weight=2.0):
        super().__init__(name="doubler")
        self.hook, self.factor = hook, self.add_weight((), keras.initializers.Constant(weight))
        self.set_specs(Spec((2,)), Spec((2,)))

    def forward(self, rows):
        action = self.hook(self.factor * rows.observation)
        return distributions.Deterministic(action, spec=self.action_spec), ()


def _assert_close(actual, expected):
    tree.assert_same_structure(actual, expected)
    for got, wanted in zip(tree.flatten(actual), map(np.asarray, tree.flatten(expected))):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)


def _meta_graph(version):
    data = pathlib.Path(version, "saved_model.pb").read_bytes()
    return saved_model_pb2.SavedModel.FromString(data).meta_graphs[0]


class WholePolicyTest(parameterized.TestCase):
    """One export of a masked, recurrent policy with nested actions."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        keras.utils.set_random_seed(0)
        cls.policy = tfpolicies.ActorPolicy(
            {
                "joint angle": spaces.Box(-9, 9, (3,)),
                "room": spaces.Discrete(4),
                "action_mask": {"gear": spaces.MultiBinary(3)},
            },
            {"arm": spaces.Box(-2, 2, (2,)), "gear": spaces.Discrete(3, start=-1)},
            torso=networks.Recurrent(4),
        )
        cls.version = tfpolicies.export(cls.policy, scratch.name)
        cls.exported = serving.load_export(scratch.name)

    def observations(self, *batch):
        random = np.random.default_rng(1)
        return {
            "joint angle": random.normal(size=(*batch, 3)),
            "room": random.integers(0, 4, batch),
            "action_mask": {"gear": 1 - np.eye(3, dtype=int)[random.integers(0, 3, batch)]},
        }

    def test_signatures(self):
        meta_graph = _meta_graph(self.version)
        found = {k: v for k, v in meta_graph.signature_def.items() if not k.startswith("__")}
        self.assertEqual(list(meta_graph.meta_info_def.tags), ["serve"])
        self.assertCountEqual(found, _SIGNATURES)
        state = {key for key in found["sample"].inputs if key.startswith("state")}
        info = {key for key in found["sample"].outputs if key.startswith("info/")}
        given = {"observation/joint.x20.angle", "observation/room", "observation/action_mask/gear"}
        given |= {"first", *state}
        action, scores = {"action/arm", "action/gear"}, {"log_prob", "entropy"}
        self.assertNotEmpty(state)
        for name, inputs, outputs in (
            ("serving_default", given, action | state),
            ("sample", given | {"seed"}, action | state | info | {"log_prob"}),
            ("log_prob", given | action, state | {"log_prob"}),
            ("rescore", given | action | info, {"log_prob"}),
            ("tempered", given | {"seed", "temperature"}, action | state | info | scores),
        ):
            self.assertCountEqual(found[name].inputs, inputs)
            self.assertCountEqual(found[name].outputs, outputs)
            for tensor in (*found[name].inputs.values(), *found[name].outputs.values()):
                self.assertEqual(tensor.tensor_shape.dim[0].size, -1)

    @parameterized.parameters(suite.cases([[()], [(2, 3)]], [[(2,)]]))
    def test_steps_match_the_live_policy(self, batch):
        observations, state = self.observations(*batch), None
        for seed in (3, 4):
            first = np.arange(np.prod(batch)).reshape(batch) == 1
            live = self.policy.act(observations, state, first=first, seed=seed)
            _assert_close(self.exported.act(observations, state, first=first, seed=seed), live)
            greedy = self.exported.act(observations, state, first=first, deterministic=True)
            wanted = self.policy.act(observations, state, first=first, deterministic=True)
            _assert_close(greedy[:3], wanted[:3])
            _assert_close(
                self.exported.log_probs(observations, live.action, state=state, first=first),
                live.log_prob,
            )
            state = live.state

    def test_each_row_takes_a_temperature_and_gives_its_entropy(self):
        observations, warmth = self.observations(2, 3), np.geomspace([0.1] * 3, [1, 2, 5])[[0, -1]]
        live = self.policy.act(observations, seed=3, temperature=warmth)
        _assert_close(self.exported.act(observations, seed=3, temperature=warmth), live)
        step, entropy = self.exported.act_and_entropy(observations, seed=3, temperature=warmth)
        _assert_close(step, live)
        _assert_close(entropy, self.policy.distribution(observations, temperature=warmth).entropy())
        many = self.observations()
        many = tree.map_structure(lambda x: np.broadcast_to(x, (20_000, *np.shape(x))), many)
        step, entropy = self.exported.act_and_entropy(many, seed=0, temperature=0.3)
        self.assertAlmostEqual(entropy[0], -step.log_prob.mean(), delta=0.03)

    def test_the_live_policy_rescores_a_served_step(self):
        observations = self.observations(4)
        step = self.exported.act(observations)
        _assert_close(
            step.log_prob, self.policy.log_probs(observations, step.action, info=step.info)
        )

    def test_no_seed_draws_afresh(self):
        draw = lambda: self.exported.actions(self.observations())["arm"].tolist()
        self.assertNotEqual(draw(), draw())

    def test_specs_state_and_an_empty_batch(self):
        self.assertEqual(self.exported.observation_spec, self.policy.observation_spec)
        self.assertEqual(self.exported.action_spec, self.policy.action_spec)
        _assert_close(self.exported.initial_state(3), self.policy.initial_state(3))
        action, log_prob = self.exported.actions_and_log_probs(self.observations(0))
        self.assertEqual((action["arm"].shape, log_prob.shape), ((0, 2), (0,)))

    @parameterized.parameters(
        ("action_mask", {"gear": [0, 0, 0]}, "mask"),
        ("joint angle", [0, np.nan, 0], "joint angle"),
        ("joint angle", [0, 0], "joint angle: expected shape"),
        ("room", 4, "room"),
        ("room", 0.5, "room"),
    )
    def test_bad_observations_are_refused(self, key, value, message):
        observations = {**self.observations(), key: value}
        for deterministic in (False, True):
            with self.assertRaisesRegex(ValueError, message):
                self.exported.actions(observations, deterministic=deterministic)

    def test_bad_options_are_refused(self):
        for options, message in (
            (dict(temperature=0.5, deterministic=True), "temperature: .* greedy step takes none"),
            (dict(temperature=[1, 0]), "temperature: expected one positive"),
            (dict(temperature=np.nan), "temperature: expected one positive"),
            (dict(temperature=[2, 2, 2]), "temperature: .* batch shape"),
            (dict(first=[True] * 3), "first"),
            (dict(state=self.exported.initial_state(3)), "state: expected batch shape"),
            (dict(deterministic=[True, False]), "deterministic"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                self.exported.act(self.observations(2), **options)

    def test_each_weight_is_stored_once(self):
        stored = tf.train.list_variables(os.path.join(self.version, "variables", "variables"))
        self.assertCountEqual(
            [tuple(shape) for name, shape in stored if "OBJECT_GRAPH" not in name],
            [tuple(variable.shape) for variable in self.policy.trainable_variables],
        )

    def test_warm_up_covers_every_signature(self):
        path = os.path.join(self.version, "assets.extra", "tf_serving_warmup_requests")
        requests = [
            prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
            for record in tf.data.TFRecordDataset(path)
        ]
        signature_defs = _meta_graph(self.version).signature_def
        self.assertEqual(
            {
                r.model_spec.signature_name: {k: t.dtype for k, t in r.inputs.items()}
                for r in requests
            },
            {
                name: {key: info.dtype for key, info in signature_defs[name].inputs.items()}
                for name in _SIGNATURES
            },
        )


class PublishingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.base = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def test_versions_keep_their_own_weights_under_any_path(self):
        base = self.base / "run [1] é*"
        old = tfpolicies.export(_Doubler(), base)
        self.assertEqual(tfpolicies.export(_Doubler(weight=3.0), base, 5), str(base / "5"))
        self.assertEqual(serving.load_export(old).actions([1, 2]).tolist(), [2, 4])
        with serving.load_export(base) as newest:
            self.assertEqual(newest.actions([1, 2]).tolist(), [3, 6])
        self.assertRaisesRegex(ValueError, "closed", newest.act, [1, 2])
        loaded = tf.saved_model.load(shutil.copytree(old, self.base / "plain"))
        outputs = loaded.signatures["serving_default"](observation=tf.ones((1, 2)))
        self.assertEqual(outputs["action"].numpy().tolist(), [[2, 2]])
        tfpolicies.export(_Doubler(), base, keep=1)
        self.assertEqual(os.listdir(base), ["6"])

    def test_a_policy_that_refuses_a_temperature_keeps_the_other_signatures(self):
        class Cold(_Doubler):
            def forward(self, rows):
                if rows.temperature is not None:
                    raise NotImplementedError("it is cold")
                return super().forward(rows)

        with self.assertLogs("tfpolicies", "WARNING"):
            exported = serving.load_export(tfpolicies.export(Cold(), self.base))
        self.assertEqual(exported.actions([1, 2]).tolist(), [2, 4])
        with self.assertRaisesRegex(ValueError, "takes no temperature"):
            exported.actions([1, 2], temperature=0.5)

    def test_a_variable_that_the_policy_does_not_list_is_exported(self):
        shift = tf.Variable(10.0)
        version = tfpolicies.export(_Doubler(lambda x: x + shift), self.base)
        self.assertEqual(serving.load_export(version).actions([1, 2]).tolist(), [12, 14])

    @parameterized.parameters(
        ("XLA", lambda x: tf.function(tf.sin, jit_compile=True)(x)),
        ("calls Python", lambda x: x + tf.reshape(tf.numpy_function(np.sum, [x], x.dtype), [])),
        ("no seed controls", lambda x: x + tf.random.normal([])),
        ("depends on its batch", lambda x: x - tf.reduce_mean(x, 0)),
        ("is NaN", lambda x: tf.sqrt(-x)),
        ("is infinite", lambda x: x / 0),
        ("differs from the policy", lambda x: x + next(_TRACES)),
    )
    def test_a_broken_policy_is_not_published(self, message, hook):
        with self.assertRaisesRegex(ValueError, message):
            tfpolicies.export(_Doubler(hook), self.base)
        self.assertEmpty(os.listdir(self.base))

    def test_refuses_diverged_weights_and_things_that_are_not_policies(self):
        with self.assertRaisesRegex(ValueError, "holds NaN"):
            tfpolicies.export(_Doubler(weight=np.nan), self.base)
        for other in ("policy.keras", mock.Mock()):  # The second has every method of a policy.
            with self.assertRaisesRegex(TypeError, "expected a tfpolicies.Policy, got"):
                tfpolicies.export(other, self.base)

    def test_errors_say_what_is_wrong_with_an_export(self):
        whole = tfpolicies.export(_Doubler(), self.base / "whole")
        graph, manifest = "saved_model.pb", "assets.extra/tfpolicies.json"
        index, data = "variables/variables.index", "variables/variables.data-00000-of-00001"
        halve = lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        flip = lambda path: path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
        files = (graph, manifest, index, data)
        cases = [
            *((name, pathlib.Path.unlink, "incomplete") for name in files),
            *((name, lambda path: path.write_bytes(b""), "corrupt") for name in files),
            (graph, halve, "corrupt"),
            (manifest, halve, "corrupt"),
            (data, flip, "corrupt"),
            (manifest, lambda path: path.write_text("[]"), "corrupt"),
            (manifest, lambda path: path.write_text("[" * 100_000), "corrupt"),
            (
                manifest,
                lambda path: path.write_text('{"format_version": 2}'),
                "newer format version",
            ),
        ]
        for number, (name, damage, message) in enumerate(cases):
            copy = shutil.copytree(whole, self.base / str(number))
            damage(copy / name)
            with self.subTest(number), self.assertRaisesRegex(ValueError, message):
                serving.load_export(copy)
        with self.assertRaisesRegex(FileNotFoundError, "missing"):
            serving.load_export(self.base / "nowhere")


if __name__ == "__main__":
    absltest.main()
