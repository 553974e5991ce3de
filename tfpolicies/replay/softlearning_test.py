import collections
import gzip
import pathlib
import pickle
import struct

import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_equal

from tfpolicies.replay import ReplayPool, softlearning
from tfpolicies.specs import Spec

_FIELDS = {
    "observation": Spec((2,)),
    "reward": Spec(),
    "terminated": Spec((), bool),
    "truncated": Spec((), bool),
}
_OBSERVATIONS = np.asfortranarray(np.arange(10.0).reshape(5, 2))
_EXPERIENCE = {
    "observations": collections.OrderedDict(observations=_OBSERVATIONS),
    "rewards": np.arange(5, dtype=">f4")[:, None],
    "terminals": np.array([[0], [1], [0], [0], [0]], bool),
    "episode_index_forwards": np.array([[0], [1], [0], [1], [0]], np.uint64),
    "infos": {"unused": np.float64(1)},
}


class _HugeArray:
    def __reduce__(self):
        function, arguments, state = np.zeros(5).__reduce__()
        return function, arguments, (1, (10**12,), *state[2:])


def _zipped(**changes):
    return gzip.compress(pickle.dumps({**_EXPERIENCE, **changes}, 4))


class SoftlearningTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.create_tempdir().full_path) / "replay_pool.pkl"
        self.pool = ReplayPool(_FIELDS, 8)

    @parameterized.parameters((3, b"numpy.core"), (3, b"numpy._core"), (4, None), (5, None))
    def test_reads_rows_and_episodes(self, protocol, module):
        data = pickle.dumps(_EXPERIENCE, protocol)
        self.path.write_bytes(
            gzip.compress(data.replace(b"numpy._core", module) if module else data)
        )
        self.pool.load_experience(self.path)
        expected = {
            "observation": _OBSERVATIONS,
            "reward": [0, 1, 2, 3, 4],
            "terminated": [0, 1, 0, 0, 0],
            "truncated": [0, 0, 0, 1, 1],
            "episode_index_forwards": [0, 1, 0, 1, 0],
            "episode_index_backwards": [1, 0, 1, 0, 0],
        }
        assert_equal(self.pool.last_n_batch(8, episode_indices=True), expected)

    @parameterized.parameters(
        ([0, 0, 0, 0, 0], [0, 1, 0, 1, 2], [0, 0, 0, 0, 1]),
        ([-1, -1, -1, -1, -1], [0, 1, 0, 1, 2], [0, 0, 0, 0, 1]),
        ([0, 0, 0, 0, 1], [0, 1, 0, 0, 1], [0, 0, 1, 0, 1]),  # A counted path follows.
    )
    def test_uncounted_rows_take_their_episodes_from_terminals(self, given, forwards, truncated):
        self.path.write_bytes(_zipped(episode_index_forwards=np.array(given)[:, None]))
        self.pool.load_experience(self.path)
        rows = self.pool.last_n_batch(8, episode_indices=True)
        assert_equal([rows["episode_index_forwards"], rows["truncated"]], [forwards, truncated])

    def test_reads_a_file_without_rows(self):
        empty = {
            key: np.zeros((0, 1)) for key in ("rewards", "terminals", "episode_index_forwards")
        }
        self.path.write_bytes(_zipped(observations=np.zeros((0, 2)), **empty))
        self.pool.load_experience(self.path)
        self.assertEmpty(self.pool)

    @parameterized.named_parameters(
        ("function", _zipped(infos=print), "builtins.print"),
        ("objects", _zipped(rewards=np.array([None] * 5)), "not boolean or numeric"),
        ("huge_array", _zipped(rewards=_HugeArray()), "not a usable array"),
        ("no_array", _zipped(rewards="text"), "expected a pickled array"),
        ("short_field", _zipped(rewards=np.zeros((4, 1))), "batch shape"),
        ("truncated", _zipped()[:-20], "cannot be read"),
        ("text", gzip.compress(b"hello"), "not a binary pickle"),
        ("list", gzip.compress(pickle.dumps([])), "must be dicts"),
        ("other_dict", gzip.compress(pickle.dumps({"a": 1})), "no field"),
        ("huge_bytes", gzip.compress(b"\x80\x04\x8e" + struct.pack("<Q", 2**50)), "cannot be read"),
        ("huge_memo", gzip.compress(b"\x80\x04Nr\xff\xff\xff\x7f."), "impossible size"),
    )
    def test_bad_file_changes_nothing(self, data, message):
        self.path.write_bytes(data)
        with self.assertRaisesRegex(ValueError, message):
            self.pool.load_experience(self.path)
        self.assertEmpty(self.pool)

    def test_unpacked_size_is_limited(self):
        self.path.write_bytes(_zipped(infos=bytes(10**5)))
        with self.assertRaisesRegex(ValueError, "over 10000 bytes"):
            softlearning._load(self.path, max_bytes=10**4)


if __name__ == "__main__":
    absltest.main()
