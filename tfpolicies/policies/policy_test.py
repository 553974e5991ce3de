"""Stateless policies: their input, seeds, tracing and spaces."""

import collections
import types
from unittest import mock

import hypothesis
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from tfpolicies import (
    ActorPolicy,
    ConstantPolicy,
    SmoothedPolicy,
    TensorDict,
    UniformPolicy,
    distributions,
    heads,
    load,
    networks,
    save,
    specs,
    testing,
)
from tools import suite

_VECTOR = spaces.Box(-1, 1, (2,))
_OBSERVATION = spaces.Dict(
    x=_VECTOR,
    pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(-5, 5, ())]),
    action_mask=spaces.Dict(tool=spaces.MultiBinary(3)),
)
_ACTION = spaces.Dict(move=_VECTOR, tool=spaces.Discrete(3))
_CLEAN = {
    "x": np.float32([[1, 0], [0, -1]]),
    "pair": (np.int64([2, 0]), np.float32([3, -4])),
    "action_mask": {"tool": np.int8([[1, 0, 1], [0, 1, 1]])},
}


def setUpModule():
    keras.utils.set_random_seed(0)


def _mlp():
    return networks.MLP((8,))


def _assert_same(got, wanted):
    tf.nest.map_structure(lambda a, b: assert_allclose(a, b, atol=1e-6), got, wanted)


class _CountsTraces(keras.layers.Layer):
    traces = 0

    def call(self, inputs):
        _CountsTraces.traces += 1
        return inputs


class InputTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.policy = ActorPolicy(_OBSERVATION, _ACTION, _mlp())

    @parameterized.named_parameters(
        (
            "lists",
            lambda: {**tf.nest.map_structure(np.ndarray.tolist, _CLEAN), "pair": [[2, 0], [3, -4]]},
        ),
        ("float64", lambda: tf.nest.map_structure(np.float64, _CLEAN)),
        ("integers", lambda: tf.nest.map_structure(np.int32, _CLEAN)),
        (
            "float64 tensors",
            lambda: tf.nest.map_structure(lambda x: tf.cast(x, tf.float64), _CLEAN),
        ),
        ("variable", lambda: {**_CLEAN, "x": tf.Variable(_CLEAN["x"])}),
        ("list of tensors", lambda: {**_CLEAN, "x": tf.unstack(_CLEAN["x"])}),
        (
            "bool mask",
            lambda: {**_CLEAN, "action_mask": {"tool": _CLEAN["action_mask"]["tool"] > 0}},
        ),
        ("other order", lambda: collections.OrderedDict(reversed(_CLEAN.items()))),
        ("read-only mapping", lambda: types.MappingProxyType(_CLEAN)),
        ("TensorDict", lambda: TensorDict(_CLEAN)),
        ("strided", lambda: {**_CLEAN, "x": np.asfortranarray(_CLEAN["x"])}),
    )
    def test_input_as_people_have_it(self, make):
        _assert_same(self.policy.act(make(), seed=1), self.policy.act(_CLEAN, seed=1))

    @parameterized.parameters(
        ({"y": 0}, ValueError, "observation/y is unexpected"),
        ({"action_mask": {}}, ValueError, "observation/action_mask/tool is missing"),
        (
            {"x": np.zeros((2, 3))},
            ValueError,
            r"observation/x: expected shape \(..., 2\), got \(2, 3\)",
        ),
        (
            {"x": np.zeros((3, 2))},
            ValueError,
            r"observation/x: expected batch shape \(2,\).* got \(3,\)",
        ),
        ({"x": [["a", "b"]] * 2}, TypeError, "observation/x: expected float32"),
        ({"x": None}, TypeError, "observation/x: expected float32"),
        ({"x": [[0, np.nan], [0, 0]]}, ValueError, "observation/x: expected finite"),
        ({"x": [[0, np.inf], [0, 0]]}, ValueError, "observation/x: expected finite"),
        ({"pair": ([3, 0], [0, 0])}, ValueError, "observation/pair/0: expected values from 0 to 2"),
        ({"pair": ([0.5, 0], [0, 0])}, ValueError, "observation/pair/0: .* got 0.5"),
        ({"pair": ([0, 0],)}, ValueError, "observation/pair: expected a tuple of 2"),
    )
    def test_bad_observations(self, change, kind, message):
        with self.assertRaisesRegex(kind, message):
            self.policy.act({**_CLEAN, **change}, seed=1)

    @parameterized.parameters(
        ({"temperature": 0.0}, ValueError, "temperature: expected positive"),
        ({"temperature": np.nan}, ValueError, "temperature: expected positive"),
        ({"temperature": [1, 1, 1]}, ValueError, r"temperature: expected a scalar or shape \(2,\)"),
        ({"temperature": {"move": 1}}, ValueError, "temperature/tool is missing"),
        ({"deterministic": "yes"}, TypeError, "deterministic"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"seed": [1, 2, 3]}, ValueError, "seed"),
        ({"state": np.zeros(2)}, TypeError, "state"),
        ({"sed": 1}, TypeError, "sed"),
    )
    def test_bad_options(self, options, kind, message):
        with self.assertRaisesRegex(kind, message):
            self.policy.actions(_CLEAN, **options)

    def test_calling_a_policy_names_its_methods(self):
        with self.assertRaisesRegex(TypeError, "use its act, actions"):
            UniformPolicy(_VECTOR, _VECTOR)(np.zeros(2))

    def test_shortcuts_agree_with_act(self):
        step = self.policy.act(_CLEAN, seed=1)
        _assert_same(self.policy.actions(_CLEAN, seed=1), step.action)
        _assert_same(self.policy.actions_and_log_probs(_CLEAN, seed=1), step[:2])

    def test_an_empty_batch(self):
        step = self.policy.act(tf.nest.map_structure(lambda leaf: leaf[:0], _CLEAN), seed=1)
        self.assertEqual((step.action["move"].shape, step.log_prob.shape), ((0, 2), (0,)))

    def test_deterministic_for_each_row(self):
        step = self.policy.act(_CLEAN, seed=1, deterministic=tf.constant([True, False]))
        greedy, sampled = (
            self.policy.act(_CLEAN, deterministic=True),
            self.policy.act(_CLEAN, seed=1),
        )
        _assert_same(
            step, tf.nest.map_structure(lambda a, b: np.stack([a[0], b[1]]), greedy, sampled)
        )

    def test_a_temperature_for_each_leaf(self):
        mixed, warm, cool = (
            self.policy.distribution(_CLEAN, temperature=each).entropy_parts()
            for each in ({"move": tf.constant(2.0), "tool": 0.001}, 2.0, 0.001)
        )
        _assert_same(mixed, {"move": warm["move"], "tool": cool["tool"]})

    def test_nan_is_not_quiet_under_xla(self):
        @tf.function(jit_compile=True, autograph=False)
        def run(rows):
            step = self.policy.act(rows, seed=1)
            drawn = self.policy.distribution(rows).sample_and_log_prob(seed=1)[1]
            return (
                step.action["move"][:, 0],
                step.log_prob,
                self.policy.log_probs(rows, step.action),
                drawn,
            )

        for bad in (np.nan, np.inf):
            for values in run({**_CLEAN, "x": np.float32([[bad, 0], [0, 0]])}):
                assert_array_equal(np.isfinite(values), [False, True])

    def test_a_bad_temperature_is_not_quiet_under_xla(self):
        policy = ActorPolicy(_VECTOR, spaces.Discrete(3), _mlp())
        act = tf.function(policy.act, jit_compile=True)
        step = act(_CLEAN["x"], temperature=tf.constant([-1.0, 1.0]))
        assert_array_equal(np.isnan(step.log_prob), [True, False])


class TracingTest(parameterized.TestCase):
    def test_few_rows_many_and_a_power_of_two_give_the_same_step_and_the_same_refusal(self):
        box = spaces.Box(-1, 1, (3,))
        policy = ActorPolicy(box, box, networks.MLP((8,)))
        random = np.random.default_rng(0)
        rows, seeds = random.uniform(-1, 1, (128, 3)), random.integers(99, size=(128, 2))
        expected = policy.actions(rows, seed=seeds)
        for size in (1, 100, 128):
            found = policy.actions(rows[:size], seed=seeds[:size])
            np.testing.assert_allclose(found, expected[:size], atol=1e-6)
            with self.assertRaisesRegex(ValueError, "observation: expected finite"):
                policy.actions(np.full((size, 3), np.nan), seed=seeds[:size])

    def test_traced_once_for_all_batch_sizes_and_values(self):
        policy = ActorPolicy(_VECTOR, _VECTOR, _CountsTraces())
        _CountsTraces.traces = 0
        for size in range(1, 9):
            policy.act(np.zeros((size, 2)).tolist(), seed=size, temperature=1 + size / 7)
        self.assertEqual(_CountsTraces.traces, 1)

    def test_no_retracing_warning(self):
        with self.assertNoLogs(tf.get_logger(), "WARNING"):
            for _ in range(8):
                ConstantPolicy(_VECTOR, _VECTOR).act([0, 0])

    @parameterized.parameters(["plain", "traced", "xla"] if suite.IS_LONG else ["plain"])
    def test_seeds(self, how):
        tf.random.set_seed(0)
        self.addCleanup(tf.random.set_seed, None)
        actions = ActorPolicy(_VECTOR, _VECTOR, _mlp()).actions
        actions = actions if how == "plain" else tf.function(actions, jit_compile=how == "xla")
        seeds = [tf.constant(7), tf.constant(7), tf.constant(8), None, None]
        drawn = [actions(np.zeros((2, 2), np.float32), seed=seed).numpy() for seed in seeds]
        assert_array_equal(drawn[0], drawn[1])
        self.assertLen(np.unique(drawn[1:]), 16)

    def test_op_determinism_makes_unseeded_calls_follow_the_global_seed(self):
        self.addCleanup(tf.random.set_seed, None)
        self.addCleanup(config.disable_op_determinism)
        tf.config.experimental.enable_op_determinism()
        runs = []
        for seed in (0, 0, 1):
            keras.utils.set_random_seed(seed)
            one, two = (ActorPolicy(_VECTOR, _VECTOR, _mlp()) for _ in range(2))
            drawn = [each.actions([0, 0]) for each in (one, one, two)]
            runs.append([*drawn, distributions.SquashedNormal([0.0, 0.0], 1.0).sample()])
        assert_array_equal(runs[0], runs[1])
        self.assertLen(np.unique(runs[1:]), 16)

    def test_disabled_eager_execution_is_refused_by_name(self):
        policy = ConstantPolicy(_VECTOR, _VECTOR)
        # These restore the two settings that it changes, since TensorFlow cannot switch back.
        self.enter_context(mock.patch.object(context, "default_execution_mode", context.EAGER_MODE))
        self.enter_context(context.eager_mode())
        tf.compat.v1.disable_eager_execution()
        for attempt in (lambda: ActorPolicy(_VECTOR, _VECTOR), lambda: policy.act([0, 0])):
            self.assertRaisesRegex(ValueError, "needs eager execution", attempt)

    def test_a_users_torso_is_listed_once_and_trained(self):
        dense = keras.layers.Dense(2, "tanh")
        inputs = keras.Input((2,))
        torso = keras.Model(inputs, keras.layers.BatchNormalization()(dense(dense(inputs))))
        policy = ActorPolicy(_VECTOR, _VECTOR, torso)
        self.assertLen(policy.trainable_variables, 6)
        rows, before = np.float32([[1, 0.5], [-1, 0.2]]), [w.numpy() for w in policy.weights]
        for _ in range(2):  # The second call reuses the trace.
            with tf.GradientTape() as tape:
                _, scores = policy.actions_and_log_probs(rows, seed=0)
        keras.optimizers.SGD(1.0).apply(
            tape.gradient(scores, policy.trainable_variables), policy.trainable_variables
        )
        for old, weight in zip(before, policy.weights):
            self.assertEqual(np.any(old != weight.numpy()), weight.trainable, weight.path)


_SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)
_FLOATS = st.builds(
    lambda bounds, shape, dtype: spaces.Box(*bounds, shape, dtype),
    st.sampled_from([(-1, 1), (0, 10), (2, 2), (0, np.inf), (-np.inf, -3), (-np.inf, np.inf)]),
    _SHAPES | st.just((0,)),
    st.sampled_from([np.float16, np.float32, np.float64]),
)
_LEAVES = st.one_of(
    _FLOATS,
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(
        lambda shape, dtype: spaces.Box(0, 1 if dtype is bool else 4, shape, dtype),
        _SHAPES,
        st.sampled_from([bool, np.int8, np.uint8, np.uint16, np.int32, np.uint32, np.uint64]),
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[1], [2, 5], [[2, 3], [4, 1]]])),
)
_SPACES = st.recursive(
    _LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "b c", "é/"]), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


class _EagerTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(suite.op_by_op())  # A trace is slower than one call.


class SpacesTest(_EagerTestCase):
    @hypothesis.settings(
        max_examples=40 if suite.IS_LONG else 6,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(_SPACES, _SPACES)
    def test_random_nested_spaces(self, observation_space, action_space):
        keras.utils.set_random_seed(0)
        observation_space.seed(0)
        observation = observation_space.sample()
        batch = tf.nest.map_structure(
            lambda leaf: np.broadcast_to(leaf, (2, 3, *np.shape(leaf))), observation
        )
        for kind in (ConstantPolicy, lambda *both: ActorPolicy(*both, _mlp(), normalize=True)):
            policy = kind(observation_space, action_space)
            action = tf.nest.map_structure(np.asarray, policy.actions(observation, seed=0))
            self.assertTrue(action_space.contains(action), action)
            step = tf.nest.map_structure(np.asarray, policy.act(batch, seed=1))
            distribution = policy.distribution(batch, info=step.info)
            self.assertTrue(np.isfinite([step.log_prob, distribution.entropy()]).all())
            assert_allclose(
                distribution.log_prob(step.action), step.log_prob, atol=1e-4, strict=True
            )

    def test_odd_spaces_work_in_every_runtime(self):
        odd = spaces.Dict(
            half=spaces.Box(-1, 1, (), np.float16),
            double=spaces.Box(np.array([0.1, 0.1]), np.array([0.1, 0.3]), dtype=np.float64),
            empty=spaces.Box(0, 1, (0, 2)),
            small=spaces.Box(-2, 1, (2,), np.int8),
            wide=spaces.Box(1, 3, (), np.uint64),
            flag=spaces.Box(0, 1, (1,), bool),
            only=spaces.Discrete(1),
        )
        keras.utils.set_random_seed(0)
        actor, constant = ActorPolicy(odd, odd, _mlp()), ConstantPolicy(odd, odd)
        testing.check_policy({"actor": actor, "constant": constant}, only=["space"])
        if suite.IS_LONG:
            testing.check_policy(actor, skip=["traced", "state", "export"])
            testing.check_policy(constant, only=["shapes", "saving"])

    @parameterized.parameters(
        spaces.Text(5), [spaces.Sequence(_VECTOR)], [spaces.Graph(_VECTOR, None)]
    )
    def test_spaces_without_a_fixed_shape_are_refused(self, space):
        with self.assertRaisesRegex(TypeError, f"observation/odd: {type(space).__name__}"):
            ActorPolicy({"odd": space}, _VECTOR)

    def test_a_space_that_is_too_deep_to_save_is_refused(self):
        deep, looped = _VECTOR, {}
        for _ in range(64):
            deep = {"a": deep}
        looped["a"] = (looped,)
        self.assertRaisesRegex(ValueError, "nested at most 64", specs.from_space, looped)
        for space in ({"a": deep}, looped):
            with self.assertRaisesRegex(ValueError, "nested at most 64 levels"):
                ActorPolicy(space, _VECTOR)
        path = self.create_tempdir().full_path + "/deep.keras"
        save(SmoothedPolicy(ActorPolicy(deep, _VECTOR, _mlp())), path)
        self.assertEqual(load(path).observation_spec, specs.from_space(deep))

    @parameterized.parameters(
        heads.Gaussian,
        heads.Beta,
        heads.Flow,
        lambda: heads.Flow(coupling="spline"),
        lambda: heads.Gaussian(squash=False),
    )
    def test_the_largest_observations_give_finite_steps(self, make):
        keras.utils.set_random_seed(0)
        policy = ActorPolicy(_VECTOR, _VECTOR, _mlp(), make())
        step = policy.act(np.random.default_rng(0).choice([-1e300, 3e38, 1e5], (64, 2)), seed=0)
        self.assertTrue(np.all(np.abs(step.action) <= 1) and np.isfinite(step.log_prob).all())

    @parameterized.parameters(
        ({"wheel": heads.Gaussian}, ValueError, r"action: expected heads for .*\['move', 'tool'\]"),
        ({"move": heads.Gaussian}, TypeError, "action/move: expected a head"),
    )
    def test_heads_of_the_wrong_structure(self, head, kind, message):
        with self.assertRaisesRegex(kind, message):
            ActorPolicy(_VECTOR, _ACTION, head=head)


class WeightlessTest(_EagerTestCase):
    def test_uniform(self):
        rows = tf.nest.map_structure(lambda leaf: np.repeat(leaf[:1], 4000, axis=0), _CLEAN)
        step = UniformPolicy(_OBSERVATION, _ACTION).act(rows, seed=0)
        assert_allclose(step.log_prob, -np.log(2 * 2 * 2), atol=1e-4)
        assert_allclose(np.bincount(step.action["tool"]) / 4000, [0.5, 0, 0.5], atol=0.03)
        assert_allclose(np.histogram(step.action["move"], 4, (-1, 1))[0] / 8000, 0.25, atol=0.02)
        with self.assertRaisesRegex(ValueError, "action: there is no uniform"):
            UniformPolicy(_VECTOR, spaces.Box(0, np.inf, (1,)))

    @parameterized.parameters(
        (spaces.Box(2, 6, ()), 4),
        (spaces.Box(2, np.inf, ()), 2),
        (spaces.Box(-np.inf, -2, ()), -2),
        (spaces.Box(-np.inf, np.inf, ()), 0),
        (spaces.Box(2, 6, (), np.int32), 4),
        (spaces.Box(2, np.inf, (), np.int64), 2),
        (spaces.Box(-np.inf, -2, (), np.int64), -2),
        (spaces.Box(-np.inf, np.inf, (), np.int64), 0),
        (spaces.Discrete(3, start=5), 5),
    )
    def test_constant_default(self, space, wanted):
        step = ConstantPolicy(_VECTOR, space).act([0, 0])
        self.assertEqual((step.action, step.log_prob), (wanted, 0))

    @parameterized.parameters((0, [0, 1]), (2, [2, 2]))
    def test_constant_stays_legal(self, tool, wanted):
        action = ConstantPolicy(_OBSERVATION, _ACTION, {"move": [0.5, 1], "tool": tool}).actions(
            _CLEAN
        )
        _assert_same(action, {"move": np.array([[0.5, 1]] * 2), "tool": np.array(wanted)})

    @parameterized.parameters([[2, 0]], [[0, np.nan]], [[0]], [[[0, 0]]])
    def test_constant_outside_the_space(self, value):
        with self.assertRaisesRegex(ValueError, "action: expected"):
            ConstantPolicy(_VECTOR, _VECTOR, value)


if __name__ == "__main__":
    absltest.main()
