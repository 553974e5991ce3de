import json
import os
import pathlib
import pickle
import struct
import zlib
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_equal

from tfpolicies.replay import ReplayPool
from tfpolicies.specs import Spec

_FIELDS = {"step": Spec((), np.int64), "more": ({"image": Spec((3,), np.uint8)},)}


def _add(pool, start, stop):
    steps = np.arange(start, stop)
    rows = {"step": steps, "more": ({"image": np.stack([steps] * 3, 1)},)}
    pool.add_samples(rows, episode_ends=steps % 7 == 6, streams=steps % 2)
    return pool


def _contents(pool):
    return pool.last_n_batch(len(pool), episode_indices=True)


def _by_hand(version=1, **changes):
    """A file of one two-step episode, written from the format's description."""
    spec = {"shape": [], "dtype": "int16", "kind": "box", "low": 0, "high": 9}
    header = dict(rows=2, capacity=4, written=2, tails=[[0, 1]], token="a", follows="", fields=spec)
    header["fields"] = {"dict": [["x", {**spec, "shape": changes.pop("shape", [])}]]}
    text = json.dumps({**header, **changes}).encode()
    data = b"tfpolicies pool\n" + struct.pack("<IQ", version, len(text)) + text
    data += struct.pack("<qqhh", 0, 1, 5, 6)
    return data + struct.pack("<I", zlib.crc32(data))


class ArchiveTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.create_tempdir().full_path)
        self.path = self.directory / "pool"

    @parameterized.parameters(0, 5, 23)
    def test_load_is_exact_and_episodes_go_on(self, count):
        pool = _add(ReplayPool(_FIELDS, 10), 0, count)
        pool.save(self.path)
        loaded = ReplayPool.load(self.path)
        self.assertEqual((loaded.fields, loaded.capacity, len(loaded)), (_FIELDS, 10, len(pool)))
        batches = [
            _add(p, count, count + 2).random_sequence_batch(50, 4, 0) for p in (pool, loaded)
        ]
        assert_equal(*batches)

    @parameterized.parameters([[("arm", 0), ("arm", 1)]], [[((1, 2), ())]], [list(np.arange(2))])
    def test_keys_that_json_lacks_come_back(self, keys):
        pool = ReplayPool({"x": dict.fromkeys(keys, Spec())}, 4)
        pool.add_samples({"x": {key: [float(i)] for i, key in enumerate(keys)}})
        pool.save(self.path)
        loaded = ReplayPool.load(self.path)
        self.assertEqual(loaded.fields, pool.fields)
        assert_equal(_contents(loaded), _contents(pool))

    def test_a_key_that_could_not_come_back_is_refused_on_saving(self):
        with self.assertRaisesRegex(TypeError, "The key b'x' cannot be stored"):
            ReplayPool({b"x": Spec()}, 4).save(self.path)
        self.assertEmpty(os.listdir(self.directory))

    def test_a_tilde_is_home(self):
        self.enter_context(mock.patch.dict(os.environ, HOME=str(self.directory)))
        _add(ReplayPool(_FIELDS, 10), 0, 3).save("~/pool")
        self.assertTrue(self.path.exists())
        pool = ReplayPool.load("~/pool")
        pool.load_experience("~/pool")
        self.assertLen(pool, 6)

    def test_reads_version_1(self):
        self.path.write_bytes(_by_hand())
        contents = _contents(ReplayPool.load(self.path))
        assert_equal([contents["x"], contents["episode_index_forwards"]], [[5, 6], [0, 1]])

    def test_increments_rebuild_the_pool(self):
        pool, rebuilt = ReplayPool(_FIELDS, 10), ReplayPool(_FIELDS, 10)
        for start, stop in [(0, 4), (4, 5), (5, 5), (5, 12), (12, 30), (30, 33)]:
            _add(pool, start, stop).save_latest_experience(self.path)
            rebuilt.load_experience(self.path)
            assert_equal(_contents(rebuilt), _contents(pool))
        alone = ReplayPool(_FIELDS, 10)
        alone.load_experience(self.path)
        self.assertLen(alone, 3)
        with self.assertRaisesRegex(ValueError, "load_experience"):
            ReplayPool.load(self.path)

    def test_increments_join_after_other_rows(self):
        source, pool = ReplayPool(_FIELDS, 10), _add(ReplayPool(_FIELDS, 10), 50, 51)
        for start in (0, 2):
            _add(source, start, start + 2).save_latest_experience(self.path)
            pool.load_experience(self.path)
        assert_equal(_contents(pool)["episode_index_forwards"], [0, 0, 0, 1, 1])

    def test_unrelated_episodes_are_not_joined(self):
        ours, theirs = (_add(ReplayPool(_FIELDS, 10), 0, 2) for _ in range(2))
        ours.save(self.path)
        theirs.save(self.path)
        _add(theirs, 2, 4).save_latest_experience(self.path)
        ours.load_experience(self.path)
        assert_equal(_contents(ours)["episode_index_backwards"], [0, 0, 0, 0])
        assert_equal(_contents(_add(ours, 4, 5))["episode_index_backwards"], [1, 0, 0, 0, 0])

    def test_failed_save_keeps_the_file_and_the_unsaved_rows(self):
        pool = _add(ReplayPool(_FIELDS, 10), 0, 2)
        pool.save(self.path)
        with mock.patch("os.fsync", side_effect=OSError), self.assertRaises(OSError):
            _add(pool, 2, 5).save(self.path)
        loaded = ReplayPool.load(self.path)
        self.assertLen(loaded, 2)
        pool.save_latest_experience(self.directory / "rest")
        loaded.load_experience(self.directory / "rest")
        assert_equal(_contents(loaded), _contents(pool))

    def test_every_cut_and_flipped_byte_is_found(self):
        pool = _add(ReplayPool(_FIELDS, 10), 0, 3)
        pool.save(self.path)
        data, before = self.path.read_bytes(), pickle.dumps(pool)
        for i, byte in enumerate(data):
            for damaged in (data[:i], data[:i] + bytes([byte ^ 1]) + data[i + 1 :]):
                self.path.write_bytes(damaged)
                with self.assertRaisesRegex(ValueError, "pool"):
                    pool.load_experience(self.path)
        self.assertEqual(pickle.dumps(pool), before)

    @parameterized.parameters(
        (dict(version=3), "format version 3"),
        (dict(rows=10**12, capacity=10**12, written=10**12), "declares"),
        (dict(shape=[10**6, 10**6]), "declares"),
        (dict(capacity=10**17), "too much memory"),
        (dict(rows=-1), "damaged header"),
        (dict(capacity="4"), "damaged header"),
        (dict(tails=[[0, 7]]), "damaged header"),
    )
    def test_false_header(self, changes, message):
        self.path.write_bytes(_by_hand(**changes))
        with self.assertRaisesRegex(ValueError, message):
            ReplayPool.load(self.path)

    def test_other_fields_are_refused(self):
        self.path.write_bytes(_by_hand())
        with self.assertRaisesRegex(ValueError, "rows/more is missing"):
            ReplayPool(_FIELDS, 4).load_experience(self.path)


if __name__ == "__main__":
    absltest.main()
