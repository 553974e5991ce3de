import collections
import copy
import pickle
from unittest import mock

import hypothesis
import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from tensorflow.python.platform import tf_logging

from tfpolicies.tensordict import TensorDict

_PLAIN = {
    "r": np.arange(12, dtype=np.float32).reshape(4, 3),
    "o": {"x": np.arange(24).reshape(4, 3, 2), "y": (np.ones((4, 3)), {"z": np.eye(4, 3)})},
}
_BATCH = TensorDict(_PLAIN)
_BACKENDS = (np.asarray, tf.constant)
_STATED = TensorDict(_PLAIN, (4,))  # Its leaves share (4, 3).
_Pair = collections.namedtuple("_Pair", "left right")
_ODD = {0: np.arange(4), "/a/b": {1: _Pair(np.ones(4), ()), 0: {}}, "a": np.eye(4), "": np.ones(4)}
_ROUTES = (
    ("dm_tree", lambda x: tree.map_structure(np.copy, x)),
    ("tf_nest", lambda x: tf.nest.map_structure(np.copy, x)),
    ("tf_function", lambda x: tf.function(lambda y: y.map(tf.identity))(x)),
    ("tf_data", lambda x: next(iter(tf.data.Dataset.from_tensor_slices(x).batch(4)))),
    ("tf_data_map", lambda x: next(iter(tf.data.Dataset.from_tensors(x).map(lambda y: y[:])))),
    ("pickle", lambda x: pickle.loads(pickle.dumps(x))),
    ("deepcopy", copy.deepcopy),
)


class StructureTest(parameterized.TestCase):
    def test_paths(self):
        for leaf in (_BATCH["o"]["x"], _BATCH["o/x"], _BATCH["o", "x"]):
            self.assertIs(leaf, _PLAIN["o"]["x"])
        self.assertIs(_BATCH["o", "y", 1, "z"], _PLAIN["o"]["y"][1]["z"])
        self.assertIn("o/y/0", _BATCH)
        for missing in ("o/w", "r/0", 0):
            self.assertNotIn(missing, _BATCH)
        with self.assertRaisesRegex(KeyError, "o/w"):
            _BATCH["o/w"]

    def test_keys_with_slashes_nest(self):
        self.assertEqual(TensorDict({"a/b": 1}, a={"c": 2}).to_dict(), {"a": {"b": 1, "c": 2}})

    def test_a_tuple_key_writes_where_it_reads(self):
        batch = TensorDict({"next": {"reward": 0, "done": 1}, ("next", "cost"): 2, ("n",): {0: 3}})
        self.assertEqual(
            batch.flatten(), {"n/0": 3, "next/cost": 2, "next/done": 1, "next/reward": 0}
        )
        changed = batch | {("next", "reward"): 4, ("new", "a"): 5, ("new", "b"): 6, "n/0": 7}
        wanted = {"n": {0: 7}, "new": {"a": 5, "b": 6}, "next": {"cost": 2, "done": 1, "reward": 4}}
        self.assertEqual(changed.to_dict(), wanted)
        self.assertEqual(TensorDict(a={"b": 1}).map(max, {("a", "b"): 2})["a", "b"], 2)
        with self.assertRaisesRegex(ValueError, "no mapping"):
            _BATCH | {("o", "y", 0): 1}

    @parameterized.named_parameters(*_ROUTES)
    def test_from_nest_keeps_a_tuple_key_whole(self, route):
        batch = route(TensorDict.from_nest({("a", "b"): np.arange(4)}))
        self.assertEqual([(type(key), key) for key in batch.to_dict()], [(tuple, ("a", "b"))])
        self.assertEqual((batch | {("a", "b"): 1}).to_dict(), {("a", "b"): 1})

    @parameterized.parameters(("batch_size", [7]), ("device", "cpu"), ("names", ["time"]))
    def test_an_option_of_pytorch_s_is_no_entry(self, name, value):
        with self.assertRaisesRegex(TypeError, f"no option {name}.*batch_shape"):
            TensorDict({"a": np.zeros((7, 5))}, **{name: value})
        self.assertIn(name, TensorDict({name: value}))

    @parameterized.parameters(
        ([([1], 0)], TypeError), ([("a/", 0)], ValueError), ([("a", 0), ("a/b", 1)], ValueError)
    )
    def test_bad_keys(self, pairs, error):
        with self.assertRaises(error):
            TensorDict(pairs)

    def test_is_immutable(self):
        source = {"a": {"b": 1}}
        frozen = TensorDict(source)
        source["a"]["b"] = 2
        self.assertEqual(frozen["a/b"], 1)
        with self.assertRaises(TypeError):
            frozen["a"]["b"] = 2
        with self.assertRaises(AttributeError):
            frozen.a = 2

    def test_equality(self):
        self.assertEqual(_BATCH, _PLAIN)
        self.assertNotEqual(_BATCH, _BATCH[::-1])
        self.assertNotEqual(_BATCH, _BATCH.select("r"))
        self.assertNotEqual(_BATCH, {1: 2})

    def test_map(self):
        self.assertEqual(_BATCH.map(np.add, _PLAIN), tree.map_structure(lambda x: 2 * x, _PLAIN))
        self.assertEqual(_BATCH.map_with_path(lambda path, _: path)["o/y/1/z"], "o/y/1/z")
        with self.assertRaisesRegex(ValueError, "o: expected the keys .* got a leaf"):
            _BATCH.map(np.add, {"r": 0, "o": 0})

    def test_flatten_and_unflatten(self):
        flat = _BATCH.flatten()
        self.assertEqual(list(flat), ["o/x", "o/y/0", "o/y/1/z", "r"])
        self.assertEqual(list(map(id, flat.values())), list(map(id, tf.nest.flatten(_PLAIN))))
        self.assertEqual(TensorDict.unflatten(flat, like=_BATCH), _BATCH)
        self.assertEqual(list(TensorDict.unflatten(flat)["o/y"]), ["0", "1"])
        with self.assertRaisesRegex(ValueError, "Expected the paths"):
            TensorDict.unflatten({}, like=_BATCH)

    def test_select(self):
        self.assertEqual(
            _BATCH.select("o/x", "r"), {"o": {"x": _PLAIN["o"]["x"]}, "r": _PLAIN["r"]}
        )

    @parameterized.parameters(*_BACKENDS)
    def test_repr_shows_shapes(self, backend):
        self.assertEqual(
            repr(_BATCH.select("o/x", "r").map(backend)),
            "TensorDict({'o/x': int64[4, 3, 2], 'r': float32[4, 3]})",
        )


class BatchTest(parameterized.TestCase):
    @parameterized.product(
        backend=_BACKENDS,
        index=[-1, np.int64(1), np.s_[1:3], None, np.s_[:, -1], [3, -1], np.s_[1:, [0, 2]]]
        + [np.array([True, False, True, True]), np.eye(4, 3, dtype=bool), np.array([[0], [2]])],
    )
    def test_indexing_is_numpys(self, backend, index):
        self.assertEqual(_BATCH.map(backend)[index], tree.map_structure(lambda x: x[index], _PLAIN))

    def test_index_from_the_back_is_refused(self):
        with self.assertRaisesRegex(ValueError, "Batch axes come first"):
            _BATCH[..., 0]

    @parameterized.parameters(*_BACKENDS)
    def test_stack_concat_and_split(self, backend):
        batch = _BATCH.map(backend)
        self.assertEqual(TensorDict.stack([batch[:, t] for t in range(3)], axis=1), _PLAIN)
        self.assertEqual(batch.split(2), [_BATCH[:2], _BATCH[2:]])
        joined = TensorDict.concat(batch.split([1, 2], axis=1), axis=1)
        self.assertEqual(joined, _PLAIN)
        self.assertIs(type(joined["r"]), type(batch["r"]))
        with self.assertRaisesRegex(ValueError, "o/x: cannot stack"):
            TensorDict.stack([batch, batch[1:]])

    @parameterized.parameters((3, 0), (0, 0), ([1, 1], 0), ([5, -1], 0), (1, 2), (1, -1))
    def test_bad_split(self, sizes, axis):
        with self.assertRaises(ValueError):
            _BATCH.split(sizes, axis)


class KeysTest(parameterized.TestCase):
    def test_integer_is_a_key_where_keys_are_integers(self):
        batch = TensorDict({1: np.arange(4), 0: {"a": np.arange(4) * 2}})
        self.assertEqual(batch[1].tolist(), [0, 1, 2, 3])
        self.assertEqual(batch[3, ...], {0: {"a": 6}, 1: 3})
        self.assertIs(batch["0/a"], batch[0]["a"])
        self.assertIs(batch[0, "a"], batch[0]["a"])
        self.assertEqual(list(batch.select(1)), [1])
        with self.assertRaises(KeyError):
            batch[2]

    def test_whole_keys(self):
        batch = TensorDict.from_nest(_ODD)
        self.assertEqual(list(batch.to_dict()), [0, "", "/a/b", "a"])
        self.assertIsInstance(batch.to_dict()["/a/b"][1], _Pair)
        self.assertIs(batch["/a/b/1/0"], _ODD["/a/b"][1].left)
        self.assertEqual(batch, _ODD)
        self.assertEqual(TensorDict.concat(batch.split(2)), _ODD)
        self.assertEqual(list(batch.select("/a/b")), ["/a/b"])

    def test_one_path_for_two_leaves_is_refused(self):
        with self.assertRaisesRegex(ValueError, "Two leaves"):
            TensorDict({0: 1, "0": 2}).flatten()

    def test_union(self):
        self.assertEqual(_BATCH | {"o": 1, "n/m": 2}, {"r": _PLAIN["r"], "o": 1, "n": {"m": 2}})


class BatchShapeTest(parameterized.TestCase):
    def test_default_is_what_the_leaves_share(self):
        self.assertEqual(_BATCH.batch_shape, (4, 3))
        self.assertEqual((_BATCH | {"n": np.ones((4, 2))}).batch_shape, (4,))
        self.assertEqual(TensorDict().batch_shape, ())
        specs = TensorDict(a=tf.TensorSpec([None, 2]), b=tf.TensorSpec([None, 3]))
        self.assertEqual(specs.batch_shape, (None,))

    def test_misfit_is_named(self):
        with self.assertRaisesRegex(ValueError, r"o/y/0: .* \(4, 3, 2\), got \(4, 3\)"):
            TensorDict(_PLAIN, (4, 3, 2))
        with self.assertRaisesRegex(ValueError, r"n: .* \(4,\), got \(5,\)"):
            _STATED | {"n": np.ones(5)}
        with self.assertRaisesRegex(ValueError, "b: "):
            TensorDict({"a": np.ones(2), "b": np.ones(3)}, (None,))
        with self.assertRaisesRegex(TypeError, "batch_shape"):
            TensorDict(_PLAIN, 4)

    def test_it_may_be_stated_by_keyword(self):
        batch = TensorDict(a=np.eye(2), batch_shape=(2,))
        self.assertEqual((list(batch), batch.batch_shape), (["a"], (2,)))

    def test_stated_one_follows(self):
        for batch, shape in (
            (_STATED["o/y/1"], (4,)),
            (_STATED.select("o/x"), (4,)),
            (_STATED[0], ()),
            (_STATED[None, 1:], (1, 3)),
            (_STATED.map(lambda x: x.reshape(4, -1).sum(1)), (4,)),
            (_STATED.map(lambda x: x[:2]), (2,)),
            (TensorDict.stack([_STATED] * 2, axis=1), (4, 2)),
            (TensorDict.concat([_STATED] * 2), (8,)),
            (_STATED.split(2)[1], (2,)),
            (_STATED.reshape((2, -1))["o"], (2, 2)),
        ):
            self.assertEqual(batch.batch_shape, shape)

    def test_subclass_can_state_it(self):
        class Own(TensorDict):
            pass

        rows = Own(_PLAIN, (4,))[:2]
        self.assertIsInstance(rows, Own)
        self.assertEqual(rows.batch_shape, (2,))

    def test_other_axes_are_out_of_reach(self):
        for call in (
            lambda: _STATED[:, 0],
            lambda: _STATED[np.eye(4, 3, dtype=bool)],
            lambda: _STATED.split(3, axis=1),
            lambda: TensorDict.concat([_STATED] * 2, axis=1),
        ):
            self.assertRaisesRegex(IndexError, "has no axis 1", call)
        with self.assertRaisesRegex(ValueError, "Cannot reshape"):
            _STATED.reshape((3, -1))

    def test_graphs_tell_batch_shapes_apart(self):
        rank = tf.function(lambda batch: len(batch.batch_shape))
        batches = _BATCH, _STATED, TensorDict(_PLAIN, ()), _BATCH, _STATED
        self.assertEqual([int(rank(each)) for each in batches], [2, 1, 0, 2, 1])
        self.assertEqual(rank.experimental_get_tracing_count(), 3)

    def test_dataset_adds_and_drops_axes(self):
        rows = tf.data.Dataset.from_tensor_slices(_STATED)
        self.assertEqual(rows.element_spec.batch_shape, ())
        self.assertEqual(rows.batch(2).element_spec.batch_shape, (None,))
        folded = rows.batch(4).map(lambda batch: batch.reshape((-1, 2)))
        self.assertEqual(next(iter(folded)).batch_shape, (2, 2))

    @hypothesis.settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @hypothesis.given(*[st.lists(st.integers(0, 3), max_size=2)] * 3, st.sampled_from(_BACKENDS))
    def test_reshape_is_numpys(self, shape, first, second, backend):
        random, count = np.random.default_rng(0), int(np.prod(shape))
        a, b = random.random((*shape, *first)), random.random((*shape, *second))
        flat = TensorDict({"a": backend(a), "b": (backend(b),)}, shape).reshape((-1,))
        self.assertEqual(flat.batch_shape, (count,))
        self.assertEqual(flat, {"a": a.reshape(count, *first), "b": (b.reshape(count, *second),)})


class PassThroughTest(parameterized.TestCase):
    @parameterized.named_parameters(*_ROUTES)
    def test_batch_shape_and_odd_keys_survive(self, through):
        result = through(_STATED)
        self.assertEqual((result.batch_shape, result["o"].batch_shape), ((4,), (4,)))
        self.assertEqual(result, _PLAIN)
        for batch_shape in (None, (4,)):
            self.assertEqual(through(TensorDict.from_nest(_ODD, batch_shape)), _ODD)

    def test_tensorflow_does_not_warn(self):
        # It warns once in a process, so the log itself may be silent already.
        with mock.patch.object(tf_logging, "log_first_n") as log:
            tf.nest.map_structure(np.copy, (_BATCH, _STATED))
            log.assert_not_called()
            with mock.patch.object(TensorDict, "__supported_by_tf_nest__", False):
                tf.nest.map_structure(np.copy, _BATCH)
            self.assertIn("Mapping types", log.call_args.args[1])

    @parameterized.named_parameters(*_ROUTES)
    def test_type_and_values_survive(self, through):
        result = through(_BATCH)
        self.assertIsInstance(result, TensorDict)
        self.assertIsInstance(result["o"], TensorDict)
        self.assertEqual(result, _PLAIN)

    def test_is_traced_once_and_indexed_by_tensors(self):
        take = tf.function(lambda batch, rows: batch[rows])
        for rows in ([0, 1], [3, -2]):
            self.assertEqual(take(_BATCH.map(tf.constant), tf.constant(rows)), _BATCH[rows])
        self.assertEqual(take.experimental_get_tracing_count(), 1)


class PathTest(absltest.TestCase):
    def test_or_with_a_path_keeps_the_siblings(self):
        batch = TensorDict({"observation": {"arm": np.zeros(4), "goal": np.zeros(4)}}, (4,))
        changed = (batch | {"observation/goal": np.ones(4)}).to_dict()
        np.testing.assert_equal(changed, {"observation": {"arm": [0] * 4, "goal": [1] * 4}})
        with self.assertRaisesRegex(ValueError, "observation/goal: expected a shape"):
            TensorDict({"reward": np.zeros(4)}, (4,)) | {"observation/goal": np.ones(5)}
        with self.assertRaisesRegex(ValueError, "no mapping"):
            batch | {"observation/arm/angle": np.ones(4)}

    def test_or_keeps_whole_keys_whole(self):
        batch = TensorDict.from_nest({"a/b": 0, "seen": {"cam/rgb": 0}})
        given = {"a/b": 1, "seen": {"cam/rgb": 2}, "next": {"/cam": 3}}
        self.assertEqual((batch | given).to_dict(), given)

    def test_a_namedtuples_parts_go_by_name_or_by_position(self):
        batch = TensorDict(point=collections.namedtuple("Point", "x y")(1, 2))
        self.assertEqual(batch.flatten(), {"point/x": 1, "point/y": 2})
        self.assertEqual(TensorDict.unflatten(batch.flatten(), like=batch), batch)
        self.assertEqual((batch["point/y"], batch["point/1"]), (2, 2))


if __name__ == "__main__":
    absltest.main()
