"""Every kind of log gives the same rows and episodes."""

import os
import tempfile
from unittest import mock

import hypothesis
import minari
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from hypothesis import strategies
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_equal

from tfpolicies.replay import ReplayPool, logs
from tfpolicies.specs import Spec
from tools import suite

_FIELDS = {"observation": {"x": Spec((2,))}, "action": Spec((), np.int64)}
_ROWS = {"observation": {"x": np.arange(10.0).reshape(5, 2)}, "action": np.arange(5)}


def _read(source):
    (load,) = logs.Reader(source, _FIELDS["observation"]).read(_FIELDS)
    return load()


def _episodes(source):
    found = _read(source)
    return [found.lengths, found.has_start & found.has_end]


class LogsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({}, [1] * 5, [1] * 5),
        ({"first": [1, 0, 1, 0, 0]}, [2, 3], [1, 0]),
        ({"done": [[0], [1], [0], [0], [1]]}, [2, 3], [1, 1]),
        ({"dones": [0, 1, 0, 0, 1]}, [2, 3], [1, 1]),
        ({"terminals": [0, 1, 0, 0, 0], "timeouts": [0, 0, 0, 1, 0]}, [2, 2, 1], [1, 1, 0]),
        ({"first": [0, 0, 1, 1, 0]}, [2, 1, 2], [0, 1, 0]),
        ({"terminated": [0, 1, 0, 0, 0], "truncated": [0, 0, 0, 1, 0]}, [2, 2, 1], [1, 1, 0]),
        ({"first": [1, 0, 1, 0, 0], "terminated": [0, 0, 0, 0, 1]}, [2, 3], [1, 1]),
    )
    def test_flags_mark_episodes(self, flags, lengths, is_whole):
        assert_equal(_episodes(_ROWS | flags), [lengths, is_whole])
        fields = {name: Spec(np.shape(column)[1:], bool) for name, column in flags.items()}
        pool = ReplayPool(_FIELDS | fields, 8)
        pool.add_samples(_ROWS | flags)
        assert_equal(_episodes(pool), [lengths, is_whole])

    def test_a_column_of_arrays_is_stacked(self):
        column = np.empty(5, object)
        column[:] = list(_ROWS["observation"]["x"])
        rows = {"observation": {"x": column}, "action": _ROWS["action"].astype(object)}
        assert_equal(_read(rows).rows, _ROWS)

    def test_observed_entries_that_the_policy_lacks_are_skipped(self):
        rows = _ROWS | {"observation": _ROWS["observation"] | {"a": ["text"] * 5}}
        for source in (rows, tf.data.Dataset.from_tensor_slices(rows).batch(2)):
            assert_equal(_read(source).rows, _ROWS)

    def test_a_blank_flag_is_no_end(self):
        with self.assertRaisesRegex(ValueError, "logs/done: row 2 is blank"):
            _read(_ROWS | {"done": [0, 1, np.nan, 0, 1]})

    def test_a_restart_does_not_make_an_episode_whole(self):
        flags = {"terminated": [0, 1, 0, 0, 0], "truncated": [0] * 5}
        pool = ReplayPool(_FIELDS | dict.fromkeys(flags, Spec((), bool)), 8)
        pool.add_samples(_ROWS | flags)
        pool.end_episodes()
        assert_equal(_episodes(pool), [[2, 3], [True, False]])

    def test_data_sets_of_rows_or_of_batches(self):
        rows = tf.data.Dataset.from_tensor_slices(_ROWS | {"first": [True, False] * 2 + [True]})
        for dataset in (rows, rows.batch(2).map(lambda batch: {**batch, "version": 3})):
            assert_equal([_read(dataset).rows, _read(dataset).lengths], [_ROWS, [2, 2, 1]])

    def test_endless_data_sets_are_refused(self):
        pool = ReplayPool(_FIELDS, 8)
        pool.add_samples(_ROWS)
        for dataset in (pool.as_dataset(2), tf.data.Dataset.from_tensor_slices(_ROWS).repeat()):
            with self.assertRaisesRegex(ValueError, "never ends"):
                _read(dataset)

    def test_a_pool_with_no_ends_has_an_episode_in_each_row(self):
        pool = ReplayPool(_FIELDS, 8)
        pool.add_samples(_ROWS)
        assert_equal([_read(pool).rows, _read(pool).lengths], [_ROWS, [1] * 5])

    @hypothesis.settings(
        max_examples=60 if suite.IS_LONG else 15, deadline=None, derandomize=True, database=None
    )
    @hypothesis.given(
        strategies.lists(
            strategies.tuples(strategies.integers(0, 2), strategies.booleans()), min_size=1
        ),
        strategies.integers(1, 12),
    )
    def test_a_pools_streams_are_sorted_into_episodes(self, steps, capacity):
        pool, running, episodes = ReplayPool({"serial": Spec()}, capacity), {}, []
        for serial, (stream, ends) in enumerate(steps):
            pool.add_samples({"serial": [serial]}, [ends], [stream])
            running.setdefault(stream, []).append(serial)
            episodes += [(running.pop(stream), True)] if ends else []
        episodes += [(rows, False) for rows in running.values()]
        oldest = len(steps) - capacity
        stored = [
            ([x for x in rows if x >= oldest], ended and rows[0] >= oldest)
            for rows, ended in episodes
        ]
        indices, lengths, is_whole = pool.episode_indices()
        serials = np.split(pool.batch_by_indices(indices)["serial"], np.cumsum(lengths)[:-1])
        found = [(rows.tolist(), whole) for rows, whole in zip(serials, is_whole, strict=True)]
        self.assertEqual(found, sorted(each for each in stored if each[0]))

    def test_minari(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.enter_context(mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder))
        x = np.arange(12, dtype=np.float32).reshape(6, 2)
        episodes = [
            EpisodeBuffer(
                observations={"x": x[start : stop + 1], "mission": ["go"] * (stop - start + 1)},
                actions=np.arange(start, stop),
                rewards=[1.0] * (stop - start), terminations=[False] * (stop - start),
                truncations=[False] * (stop - start - 1) + [True], infos={},
            )
            for start, stop in ((0, 2), (2, 5))
        ]  # fmt: skip
        minari.create_dataset_from_buffers(
            "tests/counting-v0", episodes, action_space=spaces.Discrete(5),
            observation_space=spaces.Dict(x=spaces.Box(0, 20, (2,)), mission=spaces.Text(9)),
        )  # fmt: skip
        found = _read(minari.load_dataset("tests/counting-v0"))
        assert_equal([found.rows, found.lengths, found.has_end], [_ROWS, [2, 3], [True, True]])

    @parameterized.parameters(
        ([1, 2], "expected a ReplayPool"),
        ({"action": [0]}, "'observation' is missing"),
        (_ROWS | {"action": [0]}, "expected batch shape"),
        (_ROWS | {"action": [0, 1, None, 3, 4]}, "row 2 .*action, got None"),
        (_ROWS | {"first": [1]}, "expected 5 flags"),
        ({"observation": {"x": np.zeros((0, 2))}, "action": []}, "one or more rows"),
    )
    def test_mistakes(self, source, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            _read(source)


if __name__ == "__main__":
    absltest.main()
