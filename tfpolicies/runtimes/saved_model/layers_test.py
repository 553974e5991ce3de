"""Exports of the layers and spaces that people bring."""

import os
import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import networks, serving, testing
from tools import suite

_BOX = spaces.Box(-1, 1, (2,))


def _load_and_run(version, signature, **inputs):
    """Through TensorFlow's own loader, in a Session."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        found = tf.compat.v1.saved_model.load(session, ["serve"], version).signature_def[signature]
        feeds = {info.name: inputs[name] for name, info in found.inputs.items()}
        return session.run({name: info.name for name, info in found.outputs.items()}, feeds)


class _Applies(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


class ExportTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.base = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def test_lookup_tables(self):
        (self.base / "ids.txt").write_text("500\n7\n")
        preprocessors = {
            key: keras.Sequential(
                [keras.layers.IntegerLookup(vocabulary=vocabulary), keras.layers.Embedding(3, 4)]
            )
            for key, vocabulary in (("listed", [7, 500]), ("filed", str(self.base / "ids.txt")))
        }
        space = {key: spaces.Discrete(1000) for key in preprocessors}
        policy = tfpolicies.ActorPolicy(
            space, _BOX, networks.MLP((8,)), preprocessors=preprocessors
        )
        policy.set_weights(
            [np.cos(np.arange(w.size)).reshape(w.shape) for w in policy.get_weights()]
        )
        observations = {key: np.array([7, 500, 3]) for key in space}
        expected = policy.actions(observations, deterministic=True)
        self.assertLen(np.unique(expected, axis=0), 3)
        version = tfpolicies.export(policy, self.base / "export")
        (self.base / "ids.txt").unlink()
        named = {f"observation/{key}": value for key, value in observations.items()}
        server = self.enter_context(testing.StandInServer(version))
        remote = self.enter_context(tfpolicies.RemotePolicy(server.rest_url, "policy"))
        for actions in (
            _load_and_run(version, "serving_default", **named)["action"],
            serving.load_export(version).actions(observations, deterministic=True),
            remote.actions(observations, deterministic=True),
        ):
            np.testing.assert_allclose(actions, expected, atol=1e-6)

    @parameterized.parameters(
        suite.cases(
            [spaces.Box(10, 20, (3,)), spaces.MultiBinary(3)],
            [spaces.Box(0, 1, (3,)), spaces.Box(-9, 0, (3,), np.int64), spaces.Discrete(2)],
        )
    )
    def test_a_torso_that_mixes_rows_is_refused(self, space):
        mixer = _Applies(lambda x: 100 * (x - tf.reduce_mean(x, 0)))
        policy = tfpolicies.ActorPolicy(space, _BOX, mixer)
        with self.assertRaisesRegex(ValueError, "depends on its batch"):
            tfpolicies.export(policy, self.base)
        self.assertEmpty(os.listdir(self.base))

    def test_a_layer_that_changes_its_weights_as_it_acts_is_refused(self):
        class Counts(keras.Layer):
            def build(self, shape):
                self.calls = self.add_weight((), "zeros", trainable=False)

            def call(self, x):
                self.calls.assign_add(1.0)
                return x + self.calls

        policy = tfpolicies.ActorPolicy(_BOX, _BOX, Counts())
        policy.head.dense.kernel.assign(0.1 * np.ones((2, 4)))
        for write in (tfpolicies.export, tfpolicies.export_litert, tfpolicies.export_onnx):
            self.assertRaisesRegex(
                ValueError, "differs from", write, policy, self.base / write.__name__
            )

    def test_an_unbatched_discrete_action_is_a_scalar(self):
        policy = tfpolicies.ActorPolicy(spaces.Discrete(16), spaces.Discrete(4), networks.MLP((4,)))
        version = tfpolicies.export(policy, self.base)
        server = self.enter_context(testing.StandInServer(version))
        remotes = [
            tfpolicies.RemotePolicy(url, "policy") for url in (server.rest_url, server.grpc_url)
        ]
        for client in map(self.enter_context, (serving.load_export(version), *remotes)):
            step = client.act(0, deterministic=True)
            self.assertIn(client.actions(0), {0, 1, 2, 3})
            self.assertIsInstance(step.action, np.int64)
            self.assertIsInstance(step.log_prob, np.float32)
            self.assertIsInstance(client.log_probs(0, 1), np.float32)

    def test_without_info_a_latent_policy_scores_only_its_greedy_action(self):
        actor = lambda observed: tfpolicies.ActorPolicy(observed, _BOX, networks.MLP((4,), "tanh"))
        policy = tfpolicies.LatentPolicy(actor(_BOX), actor({"observation": _BOX, "latent": _BOX}))
        exported, row = serving.load_export(tfpolicies.export(policy, self.base)), [0.5, -1]
        greedy = (each.act(row, deterministic=True).log_prob for each in (exported, policy))
        np.testing.assert_allclose(*greedy, 1e-5)
        step = exported.act(row, seed=0)
        rescored = exported.log_probs(row, step.action, info=step.info)
        np.testing.assert_allclose(rescored, step.log_prob, 1e-5)
        self.assertRaisesRegex(ValueError, "info of its", exported.log_probs, row, step.action)

    def test_a_wrapper_that_maps_over_its_rows_and_doubles_them_can_mark_bad_ones(self):
        class Doubled(tfpolicies.PolicyWrapper):
            def pure_step(self, rows, noise):
                twice = lambda x: None if x is None else tf.concat([x, x], 0)
                doubled = tf.nest.map_structure(twice, rows)._replace(checks=rows.checks)
                step = super().pure_step(doubled, twice(noise))
                return tf.nest.map_structure(lambda x: x[: rows.size], step)

        space = {"x": _BOX, "action_mask": spaces.MultiBinary(3)}
        policy = Doubled(tfpolicies.ActorPolicy(space, spaces.Discrete(3), networks.MLP(())))
        version = tfpolicies.export(policy, self.base, mark_bad_rows=True)
        inputs = {
            "observation/x": [[0, 0], [np.nan, 0]],
            "observation/action_mask": [[0, 0, 1]] * 2,
        }
        outputs = _load_and_run(version, "serving_default", **inputs)
        self.assertEqual(
            (outputs["valid"].tolist(), outputs["action"].tolist()), ([True, False], [2, 2])
        )
        with self.assertRaisesRegex(ValueError, "a row allows no action"):
            policy.act({"x": [0, 0], "action_mask": [0, 0, 0]})

    def test_bad_rows_can_be_marked(self):
        space = {"x": _BOX, "room": spaces.Discrete(4), "action_mask": spaces.MultiBinary(5)}
        policy = tfpolicies.ActorPolicy(space, spaces.MultiDiscrete([2, 3]), networks.Recurrent(4))
        version = tfpolicies.export(policy, self.base, mark_bad_rows=True)
        good = {"x": [0.5, 0], "room": 1, "action_mask": [0, 1, 0, 0, 1]}
        changes = {}, {"x": [np.nan, 0]}, {"room": 4}, {"action_mask": [1, 1, 0, 0, 0]}
        rows = [{**good, **change} for change in changes]
        exported = serving.load_export(version)
        inputs = {f"observation/{key}": [row[key] for row in rows] for key in good}
        inputs.update(
            seed=[[3, 0]] * 4,
            first=[False] * 4,
        )
        inputs["state/0"] = states = np.full((4, 4), 0.25)
        inputs["action"] = [[1, 2], [1, 2], [-1, 9], [1, 2]]
        live = policy.act(good, (states[0],), seed=3)
        for signature in ("serving_default", "log_prob", "sample"):
            outputs = _load_and_run(version, signature, **inputs)
            self.assertEqual(outputs["valid"].tolist(), [True, False, False, False])
            np.testing.assert_allclose(outputs["state/0"], [*live.state, *states[1:]], 1e-5)
        np.testing.assert_allclose(outputs["log_prob"], [live.log_prob, *[np.nan] * 3], atol=1e-6)
        self.assertEqual(outputs["action"][:3].tolist(), [[1, 2]] * 3)  # All that the mask allows.
        for row, name in zip(rows[1:], ("x", "room", "action_mask")):
            self.assertRaisesRegex(ValueError, f"observation/{name}", exported.actions, row)

        inputs.update({f"observation/{key}": [value] * 4 for key, value in good.items()})
        states[1:3, 0], inputs["first"] = np.nan, [False, False, True, False]
        outputs = _load_and_run(version, "sample", **inputs)
        self.assertEqual(outputs["valid"].tolist(), [True, False, True, True])
        self.assertRaisesRegex(
            ValueError, "state/0: expected finite", exported.act, good, (states[1],)
        )
        self.assertTrue(np.isfinite(exported.act(good, (states[1],), first=True).log_prob))


if __name__ == "__main__":
    absltest.main()
