"""`CompiledPolicy` and `export_litert`. The contract suite has the heads and the wrappers."""

import concurrent.futures
import pathlib
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import tfpolicies
from tfpolicies import ActorPolicy, CompiledPolicy, heads, networks
from tfpolicies.runtimes.litert import converter

_VECTOR = spaces.Box(-1, 1, (2,))
_MASKED = {"joint angle": _VECTOR, "action_mask": {"tool": spaces.MultiBinary(3)}}
_MIXED = {"move": _VECTOR, "tool": spaces.Discrete(3)}


def setUpModule():
    keras.utils.set_random_seed(0)


class _CallsPython(keras.layers.Layer):
    def call(self, inputs):
        return tf.ensure_shape(tf.numpy_function(np.sin, [inputs], tf.float32), inputs.shape)


def _rows(*batch_shape):
    return np.random.default_rng(0).uniform(-1, 1, (*batch_shape, 2))


def _assert_same(got, wanted):
    def check(array, tensor):
        assert_allclose(array, np.asarray(tensor), 1e-5, 1e-5, strict=True)

    tf.nest.map_structure(check, got, wanted)


def _train(policy):
    random = np.random.default_rng(0)
    for weight in policy.trainable_weights:
        weight.assign_add(random.normal(0, 0.1, weight.shape))
    policy.update_normalizer(random.normal(size=(9, 2)))


class CompiledTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.policy = ActorPolicy(_VECTOR, _VECTOR, networks.Recurrent(4))
        cls.compiled = CompiledPolicy(cls.policy, batch_size=2)

    @parameterized.parameters([()], [(1,)], [(2,)], [(5,)], [(2, 3)])
    def test_any_batch_shape(self, batch_shape):
        rows = _rows(*batch_shape)
        step = self.compiled.act(rows.tolist(), seed=3)
        self.assertTrue(
            all(isinstance(leaf, (np.ndarray, np.generic)) for leaf in tf.nest.flatten(step))
        )
        _assert_same(step, self.policy.act(rows, seed=3))

    def test_options(self):
        rows = _rows(3)
        state = self.compiled.act(rows).state
        for options in (
            {"deterministic": True},
            {"seed": 1, "temperature": [1, 2, 3], "first": [1, 0, 0]},
        ):
            _assert_same(
                self.compiled.act(rows, state, **options), self.policy.act(rows, state, **options)
            )

    def test_seeds(self):
        seeds = [7, 7, np.random.default_rng(0), np.random.default_rng(0), 8, None, None]
        drawn = [self.compiled.actions(np.zeros((2, 2)), seed=seed) for seed in seeds]
        assert_array_equal(drawn[0], drawn[1])
        assert_array_equal(drawn[2], drawn[3])
        self.assertLen(np.unique(drawn), 5 * 4)

    def test_a_step_is_not_overwritten_by_the_next(self):
        step = self.compiled.act(_rows(2))
        kept = tf.nest.map_structure(np.copy, step)
        self.compiled.act(-_rows(2))
        _assert_same(step, kept)

    @parameterized.parameters(
        lambda: networks.MLP((2, 2)),
        lambda: keras.Sequential(
            [keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
        ),
    )
    def test_it_is_a_snapshot_until_refreshed(self, torso):
        policy = ActorPolicy(_VECTOR, _VECTOR, torso(), heads.Flow(couplings=1), normalize=True)
        compiled, rows = CompiledPolicy(policy), _rows()
        with mock.patch.object(converter, "convert", wraps=converter.convert) as convert:
            for _ in range(3):
                before = policy.act(rows, deterministic=True)
                _train(policy)
                _assert_same(compiled.act(rows, deterministic=True), before)
                compiled.refresh()
                _assert_same(
                    compiled.act(rows, deterministic=True), policy.act(rows, deterministic=True)
                )
        self.assertEqual(convert.call_count, 2)
        self.assertTrue(compiled.uses_litert)

    @parameterized.parameters(
        lambda: keras.Sequential([keras.layers.Dense(2), _CallsPython()]),
        lambda: networks.MLP((2,), dtype="float64"),
    )
    def test_it_falls_back_and_says_why(self, torso):
        policy, rows = ActorPolicy(_VECTOR, _VECTOR, torso()), _rows(3)
        with self.assertLogs("tfpolicies", "WARNING") as logs:
            compiled = CompiledPolicy(policy)
            before = policy.act(rows, seed=0)
            _train(policy)
            _assert_same(compiled.act(rows, seed=0), before)
        self.assertFalse(compiled.uses_litert)
        self.assertLen(logs.output, 1)
        self.assertRegex(logs.output[0], r"falls back to tf.function.* LiteRT: .*\w")
        compiled.refresh()
        _assert_same(compiled.act(rows, seed=0), policy.act(rows, seed=0))
        with self.assertRaisesRegex(ValueError, "expected finite"):
            compiled.act([np.nan, 0], seed=0)

    def test_bad_rows_get_a_nan_log_prob_and_an_action_in_range(self):
        compiled = CompiledPolicy(ActorPolicy(_MASKED, _MIXED, networks.MLP((4,))), 4)
        angles = [[np.nan, 0], [np.inf, 0], [0, 0], [3e38, 0]]
        masks = [[1, 1, 1], [1, 1, 1], [0, 0, 0], [0, 1, 0]]
        step = compiled.act({"joint angle": angles, "action_mask": {"tool": masks}})
        assert_array_equal(np.isnan(step.log_prob), [True, True, True, False])
        self.assertContainsSubset(step.action["tool"], range(3))

    def test_a_generator_gives_the_live_policy_s_actions_and_random_repeats(self):
        steps = [
            x.act(_rows(2), seed=np.random.default_rng(0)) for x in (self.compiled, self.policy)
        ]
        _assert_same(*steps)
        random = np.random.default_rng(0)
        compiled, start = CompiledPolicy(self.policy, random=random), random.bit_generator.state
        first = compiled.actions(_rows())
        random.bit_generator.state = start
        assert_array_equal(compiled.actions(_rows()), first)

    def test_batch_shapes_and_empty_batches_are_as_in_the_live_policy(self):
        _assert_same(self.compiled.initial_state((2, 3)), self.policy.initial_state((2, 3)))
        for shape in ((0,), (2, 0)):
            _assert_same(self.compiled.act(_rows(*shape)), self.policy.act(_rows(*shape)))

    def test_threads_get_their_own_actions_also_during_refresh(self):
        compiled = CompiledPolicy(ActorPolicy(_VECTOR, _VECTOR, networks.MLP((64,))))
        rows = np.float32(_rows(8))
        wanted = compiled.policy.actions(rows, deterministic=True).numpy()

        def play(index):
            for count in range(500):
                assert_allclose(
                    compiled.actions(rows[index], deterministic=True), wanted[index], 1e-3
                )
                if index == 0 and count % 100 == 99:
                    compiled.refresh()

        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            list(threads.map(play, range(8)))

    def test_weights_behind_a_tf_function_are_refused_unless_frozen(self):
        variable = tf.Variable([1.0, 2.0])
        scale = tf.function(lambda x: variable * x)

        class Scaled(keras.Layer):
            def build(self, shape):
                self.held = variable

            def call(self, x):
                return scale(x)

        with self.assertRaisesRegex(ValueError, "tf.function of its own"):
            CompiledPolicy(ActorPolicy(_VECTOR, _VECTOR, Scaled()))
        policy = ActorPolicy(_VECTOR, _VECTOR, Scaled(trainable=False))
        compiled = CompiledPolicy(policy)
        for _ in range(2):
            variable.assign_add([1.0, 1.0])
            compiled.refresh()
            _assert_same(*(x.act(_rows(), deterministic=True) for x in (compiled, policy)))

    def test_a_failed_lookup_is_a_value_error_that_does_not_grow(self):
        codes, embedding = spaces.Box(0, 9, (2,), np.int64), keras.layers.Embedding(10, 2)
        compiled = CompiledPolicy(ActorPolicy(codes, _VECTOR, preprocessors=embedding))
        messages = set()
        for _ in range(3):
            with self.assertRaisesRegex(ValueError, "observation: .*out of bounds") as raised:
                compiled.act([1, 12])
            messages.add(str(raised.exception))
        self.assertLen(messages, 1)
        self.assertTrue(np.isfinite(compiled.act([1, 2]).log_prob))

    def test_a_bad_row_is_never_forbidden_and_never_silent(self):
        observed = {"x": _VECTOR, "room": spaces.Discrete(3), "action_mask": spaces.MultiBinary(3)}
        embedding = {"room": keras.layers.Embedding(3, 2)}
        policy = ActorPolicy(
            observed, spaces.Discrete(3), networks.MLP(()), preprocessors=embedding
        )
        for weight in policy.weights:
            weight.assign(np.random.default_rng(0).normal(size=weight.shape))
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "p.tflite")
        tfpolicies.export_litert(policy, path)
        interpreter, compiled = Interpreter(str(path)), CompiledPolicy(policy)
        greedy = interpreter.get_signature_runner("serving_default")
        for x, room, leaf in ((np.nan, 0, "x"), (0, 7, "room"), (0, -1, "room")):
            row = {"x": np.float32([[x, 0]]), "room": np.int64([room])}
            row["action_mask"] = np.int64([[0, 1, 1]])
            reply = greedy(**{f"observation/{name}": value for name, value in row.items()})
            step = compiled.act(row, deterministic=True)
            self.assertContainsSubset([reply["action"][0], step.action[0]], [1, 2])
            self.assertTrue(np.isnan([reply["log_prob"], step.log_prob]).all())
            self.assertRaisesRegex(ValueError, f"observation/{leaf}", compiled.actions, row)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, r"observation: expected shape \(..., 2\)"):
            self.compiled.act(np.zeros((2, 3)))
        with self.assertRaisesRegex(ValueError, "state: expected batch shape"):
            self.compiled.act(_rows(2), self.compiled.initial_state(3))
        with self.assertRaisesRegex(ValueError, "batch_size: expected"):
            CompiledPolicy(self.policy, 0)
        with self.assertRaisesRegex(TypeError, "policy: expected"):
            CompiledPolicy(self.compiled)


class ExportLiteRtTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "p.tflite")

    def test_the_file_runs_on_built_in_ops_alone(self):
        policy = ActorPolicy(_MASKED, _MIXED, networks.MLP((128, 128)))
        with self.assertNoLogs("absl", "WARNING"):
            tfpolicies.export_litert(policy, self.path)
        interpreter = Interpreter(model_path=str(self.path))
        self.assertCountEqual(interpreter.get_signature_list(), ["serving_default", "sample"])
        self.assertNotIn(b"Flex", self.path.read_bytes())
        self.assertLess(self.path.stat().st_size, 2 * 4 * policy.count_params())
        angles, mask, seed = np.float32([[0.3, -1]]), np.int64([[0, 1, 1]]), np.int64([[5, 6]])
        named = {"observation/joint.x20.angle": angles, "observation/action_mask/tool": mask}
        reply = interpreter.get_signature_runner("sample")(**named, seed=seed)
        step = policy.act({"joint angle": angles, "action_mask": {"tool": mask}}, seed=seed)
        _assert_same(
            [reply[name] for name in ("action/move", "action/tool", "log_prob")],
            [step.action["move"], step.action["tool"], step.log_prob],
        )

    def test_nothing_is_written_for_a_policy_that_would_not_work(self):
        with self.assertRaisesRegex(ValueError, "does not convert to LiteRT.*PyFunc"):
            tfpolicies.export_litert(ActorPolicy(_VECTOR, _VECTOR, _CallsPython()), self.path)
        diverged = ActorPolicy(_VECTOR, spaces.Discrete(2), networks.MLP((2,)))
        diverged.torso.weights[0].assign(np.full((2, 2), np.nan))
        with self.assertRaisesRegex(ValueError, "holds NaN"):
            tfpolicies.export_litert(diverged, self.path)
        self.assertEmpty(list(self.path.parent.iterdir()))


if __name__ == "__main__":
    absltest.main()
