import copy
import pickle

import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized

from tfpolicies.tensordict import TensorDict

_PLAIN = {
    "r": np.arange(12, dtype=np.float32).reshape(4, 3),
    "o": {"x": np.arange(24).reshape(4, 3, 2), "y": (np.ones((4, 3)), {"z": np.eye(4, 3)})},
}
_BATCH = TensorDict(_PLAIN)
_BACKENDS = (np.asarray, tf.constant)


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

    @parameterized.parameters(
        ([(1, 0)], TypeError), ([("a/", 0)], ValueError), ([("a", 0), ("a/b", 1)], ValueError)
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


class PassThroughTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("dm_tree", lambda x: tree.map_structure(np.copy, x)),
        ("tf_nest", lambda x: tf.nest.map_structure(np.copy, x)),
        ("tf_function", lambda x: tf.function(lambda y: y.map(tf.identity))(x)),
        ("tf_data", lambda x: next(iter(tf.data.Dataset.from_tensor_slices(x).batch(4)))),
        ("tf_data_map", lambda x: next(iter(tf.data.Dataset.from_tensors(x).map(lambda y: y[:])))),
        ("pickle", lambda x: pickle.loads(pickle.dumps(x))),
        ("deepcopy", copy.deepcopy),
    )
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


if __name__ == "__main__":
    absltest.main()
