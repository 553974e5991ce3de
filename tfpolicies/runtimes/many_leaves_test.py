"""Observations of many leaves, which graphs treat in stacks."""

import pathlib
import tempfile
from unittest import mock

import hypothesis
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies

import tfpolicies
from tfpolicies import networks, serving
from tfpolicies._core import examples
from tfpolicies._core import rows as stacks
from tfpolicies._core.layout import Layout
from tfpolicies.networks.encoder import Encoder
from tfpolicies.networks.normalizer import NormalizerOptions
from tfpolicies.runtimes.saved_model import session, versions
from tfpolicies.specs import Spec

_ACTION = Spec((2,), low=-1, high=1)
_KINDS = {
    "vector": lambda i: Spec((3,), low=-i - 1, high=i + 1),
    "scalar": lambda i: Spec((), np.float64),
    "grid": lambda i: Spec((2, 2), np.int32, -5, 5),
    "choice": lambda i: Spec((), np.int64, i, i + 2, "discrete"),
    "choices": lambda i: Spec((2,), np.int32, 0, [1, 3], "discrete"),
    "flags": lambda i: Spec((2,), np.int8, kind="binary"),
    "bytes": lambda i: Spec((2,), np.uint8, 0, 200),
}
# Sorted, the kinds take turns.
_SPACE = {f"{i}{kind}": make(i) for i in range(4) for kind, make in _KINDS.items()}


def _rows(space, count, seed=0):
    return examples.example(Layout(space, "x"), [count], np.random.default_rng(seed))


def _features(spec, rows, seen):
    """The documented encoding of one leaf, whose statistics, if any, are those of `seen`."""
    flat = rows.reshape(len(rows), -1)
    if spec.kind == "discrete":
        bounds = zip(flat.T, spec.low.flat, spec.high.flat)
        return np.hstack([x[:, None] == np.arange(low, high + 1) for x, low, high in bounds])
    if spec.dtype == np.uint8:
        return flat / 100 - 1
    if spec.kind == "binary" or seen is None:
        return flat
    seen = seen.reshape(len(seen), -1).astype(np.float64)
    return np.clip((flat - seen.mean(0)) / seen.std(0), -10, 10)


class EncodingTest(absltest.TestCase):
    @hypothesis.settings(max_examples=15, deadline=None, derandomize=True, database=None)
    @hypothesis.given(
        strategies.lists(strategies.sampled_from(sorted(_KINDS)), min_size=16, max_size=30),
        strategies.booleans(),
    )
    def test_features_are_those_of_each_leaf_in_order(self, kinds, normalize):
        space = tuple(_KINDS[kind](i) for i, kind in enumerate(["vector", *kinds]))
        options = NormalizerOptions() if normalize else None
        encoder = Encoder(Layout(space, "observation"), range(len(space)), None, options)
        seen = [None] * len(space)
        if normalize:
            encoder.update(seen := _rows(space, 20, seed=1))
        rows = _rows(space, 3)
        expected = np.hstack(list(map(_features, space, rows, seen)))
        found, _ = encoder.encode(tuple(map(tf.constant, rows)))
        np.testing.assert_allclose(found, expected, atol=1e-5)

    def test_a_further_leaf_adds_only_its_input_and_its_assertion(self):
        def operations(count):
            policy = tfpolicies.ActorPolicy(
                (Spec((3,)),) * count, _ACTION, networks.MLP((4,)), normalize=False
            )
            act = tf.function(lambda x: policy.actions(x, deterministic=True), autograph=False)
            graph = act.get_concrete_function((tf.TensorSpec([None, 3]),) * count).graph
            return len(graph.get_operations())

        self.assertLessEqual(operations(20) - operations(10), 3 * 10)


class RuntimesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.policy = tfpolicies.ActorPolicy(_SPACE, _ACTION, networks.MLP((8,)), normalize=True)
        random = np.random.default_rng(0)
        for weight in cls.policy.trainable_weights:
            weight.assign(random.normal(0, 0.2, weight.shape))
        cls.policy.update_normalizer(_rows(_SPACE, 20, seed=1))
        cls.rows = _rows(_SPACE, 3)
        with mock.patch.object(stacks, "_FEWEST", 99):  # Leaf by leaf.
            cls.expected = tf.function(lambda: cls.greedy(cls.policy, cls.rows), autograph=False)()
        base = cls.enter_context(tempfile.TemporaryDirectory())
        cls.path = pathlib.Path(tfpolicies.export(cls.policy, base))
        cls.exported = cls.enter_context(serving.load_export(cls.path))
        cls.compiled = tfpolicies.CompiledPolicy(cls.policy, 3)

    @staticmethod
    def greedy(actor, rows):
        return actor.actions(rows, deterministic=True)

    def named(self):
        rows = versions.read_manifest(self.path).observation.rows
        return {name: self.rows[name.removeprefix("observation/")] for name in rows}

    def test_all_act_as_the_leaves_do_one_by_one(self):
        for actor in (self.policy, self.exported, self.compiled):
            np.testing.assert_allclose(self.greedy(actor, self.rows), self.expected, atol=1e-5)
        self.assertTrue(self.compiled.uses_litert)

    def test_xla_compiles_a_loaded_export(self):
        loaded = tf.saved_model.load(self.path)
        inputs = {name: tf.constant(rows) for name, rows in self.named().items()}
        call = tf.function(lambda x: loaded.signatures["serving_default"](**x), jit_compile=True)
        np.testing.assert_allclose(call(inputs)["action"], self.expected, atol=1e-5)

    @parameterized.parameters(
        ("2vector", np.nan, "finite numbers"),
        ("3scalar", np.inf, "finite numbers"),
        ("1choice", 0, "values from 1 to 3"),
        ("2choices", 2, "values from 0 to 3"),
        ("0flags", 2, "values from 0 to 1"),
    )
    def test_a_bad_value_is_refused_by_name_or_marks_its_row(self, key, value, expected):
        rows = {**self.rows, key: self.rows[key].copy()}
        rows[key][1] = value
        message = f"observation/{key}: expected {expected}"
        for actor in (self.policy, self.exported):
            with self.assertRaisesRegex(ValueError, message):
                self.greedy(actor, rows)
        self.addCleanup(tf.config.run_functions_eagerly, False)
        log_probs = self.compiled.act(rows).log_prob
        self.assertEqual(np.isnan(log_probs).tolist(), [False, True, False])
        tf.config.run_functions_eagerly(True)
        with self.assertRaisesRegex(ValueError, message):
            self.greedy(self.policy, rows)
        self.assertIn(f"observation/{key}", versions.read_manifest(self.path).rules.values)

    @parameterized.parameters("0choice", "2grid", "3vector")
    def test_the_export_names_an_input_with_too_few_rows(self, key):
        model = session.SessionModel(self.path)
        self.addCleanup(model.close)
        inputs = {**self.named(), f"observation/{key}": self.rows[key][:1]}
        message = rf"observation/{key}: expected as many rows as observation/0bytes, got\] \[1\]"
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
            model.run("serving_default", inputs)

    def test_a_stacked_leaf_has_its_gradient(self):
        def gradient():
            leaf = tf.constant(self.rows["2vector"])
            actions = self.greedy(self.policy, {**self.rows, "2vector": leaf})
            return tf.gradients(actions, leaf)[0]

        with mock.patch.object(stacks, "_FEWEST", 99):
            expected = tf.function(gradient, autograph=False)()
        self.assertGreater(np.abs(expected).max(), 1e-3)
        np.testing.assert_allclose(tf.function(gradient, autograph=False)(), expected, atol=1e-6)

    def test_statistics_that_are_nan_are_not_exported(self):
        policy = tfpolicies.ActorPolicy(Spec((2,)), _ACTION, networks.MLP((4,)), normalize=True)
        next(w for w in policy.weights if w.name == "gain").assign([1, np.nan])
        with self.assertRaisesRegex(ValueError, "gain.* holds NaN"):
            tfpolicies.export(policy, self.enter_context(tempfile.TemporaryDirectory()))


if __name__ == "__main__":
    absltest.main()
