"""What preprocessors of branches, and torsos with named inputs, are given."""

import keras
import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose

from tfpolicies import networks, values

_PAIR = spaces.Box(-9, 9, (2,))
_EYE = spaces.Box(0, 255, (1, 2, 1), np.uint8)
_SPACE = {"goal": _PAIR, "arm": {"tool": spaces.Discrete(3, start=1), "angle": _PAIR}}
_ROW = {"goal": [[5.0, 6.0]], "arm": {"tool": [3], "angle": [[1.0, 2.0]]}}


def setUpModule():
    keras.utils.set_random_seed(0)


class Spy(keras.Layer):
    """Keeps what it was last called with, and returns all its numbers."""

    def __init__(self, keys=None):
        super().__init__()
        self.input_keys, self.seen = keys, lambda: None

    def call(self, given):
        seen = tree.map_structure(lambda each: each.numpy().tolist(), given)
        self.seen = lambda: seen
        flat = [tf.reshape(tf.cast(each, tf.float32), [1, -1]) for each in tree.flatten(given)]
        return tf.concat(flat, axis=-1)


def _embed(space, row, torso=None, **options):
    critic = values.StateValue(space, torso or networks.MLP(()), **options)
    leaves, _ = critic._trunk._layout.arrays(row)
    return critic._trunk.embed(critic._trunk._layout.unflatten(map(tf.constant, leaves)))[0][None]


def _model(*names, size=2, as_list=False):
    """A functional model that joins its inputs in the order given."""
    given = {name: keras.Input((size,), name=name.replace("/", "_")) for name in names}
    joined = keras.ops.concatenate(list(given.values()), axis=-1)
    return keras.Model(list(given.values()) if as_list else given, joined)


class BranchTest(parameterized.TestCase):
    def test_the_flat_order(self):
        space = spaces.Dict([("z", _PAIR), ("b", spaces.Tuple([spaces.Discrete(2), _PAIR]))])
        assert_allclose(_embed(space, {"z": [[1, 2]], "b": ([1], [[3, 4]])}), [[0, 1, 3, 4, 1, 2]])

    def test_a_wrapper_may_hand_one_of_many_like_leaves_another_dtype(self):
        critic = values.StateValue((spaces.Box(0, 9, (1,), np.int32),) * 4, networks.MLP(()))
        rows = tuple(map(tf.constant, ([[1]], [[2.5]], [[3]], [[4]])))
        assert_allclose(critic._trunk.embed(rows)[0][None], [[1, 2.5, 3, 4]])

    def test_a_layer_gets_the_scaled_nest(self):
        spy, space = Spy(), {**_SPACE, "eyes": (_EYE, _PAIR)}
        row = {**_ROW, "eyes": ([[[[0], [255]]]], [[7, 8]])}
        found = _embed(space, row, preprocessors={"eyes": spy, "arm": Spy()})
        self.assertEqual(spy.seen(), ([[[[-1], [1]]]], [[7, 8]]))
        assert_allclose(found, [[1, 2, 2, -1, 1, 7, 8, 5, 6]])

    def test_leaves_are_normalised_and_masks_are_not(self):
        spy, space = Spy(), {"x": _PAIR, "action_mask": spaces.Box(0, 1, (2,))}
        critic = values.StateValue(space, preprocessors=spy, normalize=True)
        critic.update_normalizer({"x": [[0, 0], [2, 4]], "action_mask": [[1, 1], [1, 0]]})
        critic._trunk.embed({"x": tf.constant([[3.0, 0]]), "action_mask": tf.constant([[1.0, 0]])})
        self.assertEqual(spy.seen(), {"x": [[2, -1]], "action_mask": [[1, 0]]})

    @parameterized.parameters(False, True)
    def test_a_functional_model_gets_its_inputs_by_name(self, as_list):
        model, row = _model("b", "a", as_list=as_list), {"a": [[1, 2]], "b": [[3, 4]]}
        found = _embed({"x": {"a": _PAIR, "b": _PAIR}}, {"x": row}, preprocessors={"x": model})
        assert_allclose(found, [[3, 4, 1, 2]])

    def test_a_list_of_inputs_takes_a_tuple_by_position(self):
        model = _model("b", "a", as_list=True)
        found = _embed((_PAIR, _PAIR), ([[1, 2]], [[3, 4]]), preprocessors=model)
        assert_allclose(found, [[1, 2, 3, 4]])

    @parameterized.parameters((None, [[1, 2]]), (["a"], {"a": [[1, 2]]}))
    def test_a_branch_of_one_leaf_is_bare_unless_named(self, keys, expected):
        spy = Spy(keys)
        _embed({"x": {"a": _PAIR}}, {"x": {"a": [[1, 2]]}}, preprocessors={"x": spy})
        self.assertEqual(spy.seen(), expected)

    @parameterized.parameters(
        (lambda: {"arm": Spy(), "arm/tool": Spy()}, None, "overlap in observation/arm/tool"),
        (lambda: {"arm": Spy()}, ["arm/tool"], r"in use.*\['observation/arm/angle'\]"),
        (lambda: {"arm": _model("angle", "tol")}, None, r"nothing is named \['tol'\]"),
        (lambda: {"arm": _model("angle")}, None, r"would not see \['tool'\]"),
        (lambda: {"arm": keras.layers.Identity()}, None, "one tensor for observation/arm"),
        (lambda: {"arm": keras.layers.Dense(2)}, None, "observation/arm.*'angle'"),
        (
            lambda: {"arm": keras.Sequential([keras.Input((2,)), networks.MLP()])},
            None,
            "observation/arm",
        ),
    )
    def test_refusals(self, preprocessors, keys, message):
        with self.assertRaisesRegex(ValueError, message):
            values.StateValue(_SPACE, preprocessors=preprocessors(), observation_keys=keys)


class TorsoTest(parameterized.TestCase):
    def test_parts_are_encoded_and_keep_their_shapes(self):
        spy = Spy(("arm", "goal", "eye", "time"))
        space = {**_SPACE, "eye": _EYE, "time": spaces.Box(0, 9, ()), "action_mask": _PAIR}
        row = {**_ROW, "eye": [[[[0], [255]]]], "time": [4], "action_mask": [[1, 0]]}
        _embed(space, row, spy, preprocessors={"goal": keras.layers.Rescaling(2)})
        arm = {"angle": [[1, 2]], "tool": [[0, 0, 1]]}
        expected = {"arm": arm, "goal": [[10, 12]], "eye": [[[[-1], [1]]]], "time": [[4]]}
        self.assertEqual(spy.seen(), expected)

    @parameterized.parameters(
        lambda: _model("goal", "arm/angle"),
        lambda: keras.Sequential([_model("goal", "arm/angle"), networks.MLP(())]),
    )
    def test_paths_as_names(self, torso):
        found = _embed(_SPACE, _ROW, torso(), observation_keys=["goal", "arm/angle"])
        assert_allclose(found, [[5, 6, 1, 2]])

    def test_a_mask_comes_if_it_is_named(self):
        space, row = {"x": _PAIR, "action_mask": _PAIR}, {"x": [[3, 4]], "action_mask": [[0, 1]]}
        assert_allclose(_embed(space, row, _model("x", "action_mask")), [[3, 4, 0, 1]])

    @parameterized.parameters(False, True)
    def test_one_vector_input_gets_the_flat_vector(self, as_list):
        found = _embed(_SPACE, _ROW, _model("goal", size=7, as_list=as_list))
        assert_allclose(found, [[1, 2, 0, 0, 1, 5, 6]])

    def test_a_critic_names_its_action(self):
        action = spaces.Box(0, 4, (2,))
        named = values.ActionValue(_PAIR, action, _model("observation", "action", as_list=True))
        flat = values.ActionValue(_PAIR, action, networks.MLP(()))
        flat.set_weights(named.get_weights())
        assert_allclose(named([1, 2], [3, 0]), flat([1, 2], [3, 0]))
        with self.assertRaisesRegex(ValueError, r"would not see \['action'\]"):
            values.ActionValue({"a": _PAIR, "b": _PAIR}, action, _model("a", "b"))
        with self.assertRaisesRegex(ValueError, "the observation has that key too"):
            values.ActionValue({"a": _PAIR, "action": _PAIR}, action, _model("a", "action"))

    def test_before_a_recurrent_cell(self):
        space = {"a": _PAIR, "b": _PAIR}
        named = values.StateValue(space, networks.Recurrent(3, before=_model("b", "a")))
        flat = values.StateValue(space, networks.Recurrent(3))
        flat.set_weights(named.get_weights())
        a, b = np.random.default_rng(0).normal(size=(2, 2, 3, 2))
        assert_allclose(named.unroll({"a": a, "b": b})[0], flat.unroll({"a": b, "b": a})[0])

    @parameterized.parameters(
        (lambda: _model("goal", "hand"), r"'arm/tool', 'goal'\], so nothing is named \['hand'\]"),
        (lambda: _model("goal", "arm/angle"), r"not see \['arm/tool'\].*observation_keys"),
        (lambda: _model("goal", "arm"), "'arm' is one tensor, but that key is a branch"),
        (lambda: _model("goal", "arm/angle", "arm/tool"), r"'arm/tool': \(N, 3\)"),
    )
    def test_refusals(self, torso, message):
        with self.assertRaisesRegex(ValueError, message):
            values.StateValue(_SPACE, torso())


if __name__ == "__main__":
    absltest.main()
