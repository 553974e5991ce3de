"""Rows out of order are refused wherever a column shows it, and rows in order never."""

import pathlib
import tempfile
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.csv
from absl.testing import absltest, parameterized
from numpy.testing import assert_equal

from tfpolicies.replay.logs import Reader, piles, read_logs
from tfpolicies.specs import Spec

_FIELDS = {"observation": Spec(), "action": Spec((), np.int64)}
_LENGTHS = [3, 5, 4, 6, 2, 4] * 2  # Of two environments, which take 24 steps each.
_ROWS, _TIMES = np.arange(48), np.concatenate(list(map(np.arange, _LENGTHS)))
_IDS = np.repeat(np.arange(12), _LENGTHS)
_DONE = np.diff(_IDS, append=12) > 0
_COLUMNS = {
    "done": _DONE,
    "first": _TIMES == 0,
    "t": _TIMES,
    "step": _ROWS % 24,
    "timestamp": _ROWS % 24 // 2,
    "env_id": _ROWS // 24,
    "episode_id": _IDS,
    "next_obs": np.where(_DONE, -1, _ROWS + 1) / 10,
}
_ORDERS = {
    "interleaved": _ROWS.reshape(2, -1).T.ravel(),
    "reversed": _ROWS[::-1],
    "shuffled": np.random.default_rng(0).permutation(48),
}


def _table(names, order=_ROWS, **more):
    columns = {"obs": _ROWS / 10, "action": _ROWS} | {x: _COLUMNS[x] for x in names.split()} | more
    return {name: np.asarray(column)[order] for name, column in columns.items()}


def _lengths(source, columns=None, fields=_FIELDS, **options):
    blocks = Reader(read_logs(source, columns), fields["observation"]).read(fields, **options)
    return sorted(np.concatenate([load().lengths for load in blocks]))


class OrderTest(parameterized.TestCase):
    @parameterized.parameters(
        ("done t", "interleaved reversed shuffled", "its step is not after"),
        ("first step", "interleaved reversed shuffled", "its step is not after"),
        ("done timestamp", "reversed shuffled", "its time is earlier"),
        ("done env_id", "interleaved shuffled", "another env_id"),
        ("done next_obs", "interleaved reversed shuffled", "not the `next_observation`"),
        ("episode_id next_obs", "reversed", "not the `next_observation`"),
        ("done first", "interleaved reversed shuffled", "is not `first`"),
        ("done episode_id", "reversed shuffled", "a flag splits"),
        ("first episode_id", "reversed shuffled", "a flag splits"),
    )
    def test_a_column_shows_the_order(self, names, orders, message):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "logs.csv")
        self.enter_context(mock.patch.object(piles, "BLOCK_BYTES", 6000))

        def sources(rows):
            pyarrow.csv.write_csv(pyarrow.table(rows), path)
            return rows, path

        for source in sources(_table(names)):
            assert_equal(_lengths(source), sorted(_LENGTHS))
        for order in orders.split():
            for source in sources(_table(names, _ORDERS[order])):
                self.assertRaisesRegex(ValueError, message, _lengths, source)
                _lengths(source, needs_marks=False)  # As for cloning without memory.

    @parameterized.parameters(
        ({"timestamp": np.where(_ROWS < 5, _ROWS, _ROWS - 3600)}, {}),
        ({"timestamp": ["1/2/2026"] * 48}, {}),
        ({"timestep": [0.01] * 48}, {}),
        ({"session_id": _ROWS // 2 % 4}, {}),
        ({"env_id": [None] * 48}, {}),
        ({"next_obs": _ROWS / 10 + 0.1001}, {}),
        ({"next_obs": np.zeros((48, 3))}, {}),
        ({"first": (_TIMES == 0) & (_ROWS != 24)}, {}),
        ({"episode_id": _IDS % 6}, {}),
        ({"t": -_TIMES}, {"observation": "t"}),
        ({"t": -_TIMES}, {"time": None}),
        ({"next_obs": _ROWS / 10}, {"next_observation": None}),
    )
    def test_rows_in_order_are_not_refused(self, more, columns):
        assert_equal(_lengths(_table("done", **more), columns), sorted(_LENGTHS))

    def test_an_id_sorts_interleaved_rows(self):
        rows = _table("done first next_obs env_id episode_id", _ORDERS["interleaved"])
        for name in ("episode_id", "env_id"):
            assert_equal(_lengths(rows, {"episode": name}), sorted(_LENGTHS))
        early = {name: column[:8] for name, column in rows.items() if name != "first"}
        assert_equal(_lengths(early, {"episode": "env_id", "episode_id": None}), [1, 1, 3, 3])

    def test_observations_with_parts(self):
        fields = _FIELDS | {"observation": {"x": Spec(), "none": Spec((0,))}}
        seen, later = ({"x": x, "none": np.zeros((3, 0))} for x in ([0, 1, 2], [1, 2, 3]))
        rows = {"obs": seen, "action": [0] * 3, "done": [0, 0, 1], "x": [2, 1, 0]}
        for each in (rows, rows | {"next_obs": later}):
            assert_equal(_lengths(each, fields=fields), [3])
        with self.assertRaisesRegex(ValueError, "row 1 .*next_observation"):
            _lengths(rows | {"next_obs": seen | {"more": [0] * 3}}, fields=fields)


if __name__ == "__main__":
    absltest.main()
