"""Files, in other people's columns, give the rows that arrays do."""

import decimal
import gzip
import pathlib
import tempfile
import types
from unittest import mock

import hypothesis
import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies
from numpy.testing import assert_allclose, assert_equal

from tfpolicies.replay.logs import Reader, csv_file, piles, read_logs
from tfpolicies.specs import Spec
from tools import suite

_NUMBER = Spec((), np.float64)
_FIELDS = {"observation": Spec((2,)), "action": Spec((), np.int64), "reward": _NUMBER}
_ROWS = {
    "observation": np.array([[0.5, -1], [1.25, 2], [0, 3]]),
    "action": np.array([1, 0, 2]),
    "reward": np.array([1234.5, 0, -2]),
}
_CLEAN = "obs_0,obs_1,action,reward,done\n0.5,-1,1,1234.5,0\n1.25,2,0,0,1\n0,3,2,-2,1\n"


def _blocks(source, columns=None, fields=_FIELDS, **options):
    reader = Reader(read_logs(source, columns), fields["observation"])
    return [load() for load in reader.read(fields, **options)]


def _read(source, columns=None, fields=_FIELDS):
    (logs,) = _blocks(source, columns, fields)
    return logs


def _episodes(blocks):
    """Each one's actions, and whether it has its start and its end."""
    return sorted(
        (actions.tolist(), bool(has_start), bool(has_end))
        for logs in blocks
        for actions, has_start, has_end in zip(
            np.split(logs.rows["action"], logs.starts[1:]), logs.has_start, logs.has_end
        )
    )


def _numbered(count, **columns):
    rows = {"obs_0": np.zeros(count), "obs_1": np.zeros(count), "reward": np.ones(count)}
    return rows | {"action": np.arange(count)} | columns


def _write_examples(path, rows):
    with tf.io.TFRecordWriter(str(path), "GZIP" if path.suffix == ".gz" else "") as writer:
        for row in zip(*rows.values()):
            example = tf.train.Example()
            for name, value in zip(rows, row):
                feature = example.features.feature[name]
                kind = feature.int64_list if value.dtype.kind == "i" else feature.float_list
                kind.value.extend(value.ravel())
            writer.write(example.SerializeToString())


class _WithFiles(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def write(self, text, name="logs.csv"):
        (self.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.folder / name


class FormatsTest(_WithFiles):
    @parameterized.parameters(
        _CLEAN,
        "\ufeff" + _CLEAN.replace("\n", "\r\n").strip(),
        _CLEAN.replace(",", "\t"),
        _CLEAN.replace(",", " , "),
        _CLEAN.upper().replace(",", ";").replace(".", ","),
        "sep=;\nOur logs;;\n\n" + _CLEAN.replace(",", ";").replace("\n", "\n;;;;\n \n"),
        "Clicks, by day\nShop;North;;;\n" + _CLEAN.replace(",", ";"),
        "Logs\n# Exported on 2026-01-02, 10:00\n\n" + _CLEAN,
        'Obs 1,Obs 2,Action,Reward,Done\n0.5,-1,1,"1,234.5",FALSE\n1.25,2,0,0,TRUE\n0,3,2,-2,True',
        "obs[1];obs[0];action;reward;done\n−1;0,5;1,0;1.234,5;no\n2;1,25;0;0;yes\n3;0;2;-2;yes",
        ',obs,actions,rewards,dones,note\n0,"[0.5, -1]",1,1234.5,0,"a\nb"\n1,[1.25  2.],0,0,1,\n'
        '2,"[0, 3]",2,-2,1,é\n',
    )
    def test_csv_as_it_is_saved(self, text):
        found = _read(self.write(text))
        assert_equal([found.rows, found.lengths], [_ROWS, [2, 1]])

    @parameterized.parameters(
        (_CLEAN.replace("1234.5", ""), "reward: row 1 of .*logs.csv is blank"),
        (_CLEAN.replace(",0,1\n", ",0,\n"), "done: row 2 of .* is blank"),
        (_CLEAN.replace("1.25", "n/a"), "obs_0: row 2 of .*got 'n/a'"),
        (_CLEAN.replace("1.25", '"1,25"'), "two decimal marks, in .*5 and 1,25"),
        ("obs_0;obs_1;action;reward\n1;2;0;1,234\n", "1,234 may have decimals or thousands"),
        (_CLEAN.replace("done", "Finished"), "'Finished' may mark episodes"),
        ("obs_0,obs_1,action,reward,done,is_truncated\n1,2,0,3,0,1\n", "{'truncated': 'is_trunc"),
        (_CLEAN.replace("done", "Reward ").replace("reward", "REWARD"), "named alike"),
        (_CLEAN.replace("done", "obs_2"), "expected 2 numbers in a row, got 3"),
        (_CLEAN.replace("reward", "click"), "'reward' is missing.*'click'"),
        ("obs_0,obs_1,action,reward\n1,2,0,(3)\n", r"got '\(3\)'"),
        (_CLEAN[:-6], "logs.csv: .*Expected 5 columns"),
        (_CLEAN.encode("utf-16"), "UTF-8"),
        (_CLEAN.splitlines()[0] + "\n,,,,\n", "one or more rows"),
        ("", "no line that names columns"),
    )
    def test_what_is_wrong_with_a_csv_is_named(self, text, message):
        with self.assertRaisesRegex(ValueError, message):
            _read(self.write(text))

    def test_every_format_and_several_files(self):
        lists = {name: column.tolist() for name, column in _ROWS.items()}
        pyarrow.parquet.write_table(pyarrow.table(lists), self.folder / "part-2.parquet")
        _write_examples(self.folder / "part-10.tfrecord-00001-of-00002", _ROWS)
        _write_examples(self.folder / "part-11.tfrecord.gz", _ROWS)
        text = "obs_1,obs_0,reward,action\n7,6,9,8\n"
        self.write(gzip.compress(text.encode()), "part-1.csv.gz")
        self.write("", "_SUCCESS")
        first = {"observation": [[6, 7]], "action": [8], "reward": [9]}
        expected = {name: np.concatenate([first[name], *[_ROWS[name]] * 3]) for name in first}
        for source in (self.folder, str(self.folder / "part-*")):
            assert_equal(_read(source).rows, expected)

    def test_parquet_with_structs_nested_lists_and_gaps(self):
        fields = {"observation": {"grid": Spec((1, 2)), "arm": {"angle": Spec()}}}
        path, row = self.folder / "logs.parquet", {"grid": [[1.0, 2.0]], "arm": {"angle": 3.0}}
        pyarrow.parquet.write_table(pyarrow.table({"obs": [row, row]}), path)
        expected = {"grid": [[[1, 2]]] * 2, "arm": {"angle": [3, 3]}}
        assert_equal(_read(path, fields=fields).rows["observation"], expected)
        assert_equal(
            _read(path, {"observation": "obs.grid"}, {"observation": Spec((1, 2))}).rows,
            {"observation": [[[1, 2]]] * 2},
        )
        pyarrow.parquet.write_table(
            pyarrow.table({"obs.grid": [[1, 2]], "obs.arm.angle": [3]}), path
        )
        assert_equal(_read(path, fields=fields).rows["observation"]["grid"], [[[1, 2]]])
        for change in ({"grid": None}, {"grid": [[1.0, None]]}, {"grid": [[1.0]]}):
            pyarrow.parquet.write_table(pyarrow.table({"obs": [row, row, row | change]}), path)
            with self.assertRaisesRegex(ValueError, "obs.grid: (row 3 of|its rows have different)"):
                _read(path, fields=fields)

    @parameterized.parameters("logs.parquet", "logs.tfrecord", "logs.csv.gz", "logs.csv.bak")
    def test_a_file_of_another_kind_is_named(self, name):
        with self.assertRaisesRegex(ValueError, name):
            _read(self.write(_CLEAN, name))

    def test_a_partitioned_data_set(self):
        table = pyarrow.table(_numbered(4, day=[1, 1, 2, 2], episode_id=[0, 0, 1, 1]))
        for key in ("day", "episode_id"):
            pyarrow.parquet.write_to_dataset(table, self.folder / key, [key])
        with self.assertRaisesRegex(ValueError, r"partitioned.*day/\*\*/\*.parquet"):
            _read(self.folder / "day")
        assert_equal(_read(self.folder / "day/**/*.parquet").lengths, [2, 2])
        with self.assertRaisesRegex(ValueError, "episode_id=0 names an episode"):
            _read(self.folder / "episode_id/**/*.parquet")

    def test_files_that_are_absent_or_differ(self):
        with self.assertRaises(FileNotFoundError):
            read_logs(self.folder / "*.csv")
        with self.assertRaisesRegex(ValueError, "only one of .* has `done`"):
            _read([self.write(_CLEAN), self.write(_CLEAN.replace("done", "x"), "b.csv")])
        plain = self.write(_CLEAN.replace("done", "x"))
        for name, message in (("weight", "has `weight`"), ("finished", "b.csv: 'finished' may")):
            with self.assertRaisesRegex(ValueError, message):
                _read([plain, self.write(_CLEAN.replace("done", name), "b.csv")])


class NamesTest(parameterized.TestCase):
    @parameterized.parameters(
        "observations actions rewards terminals timeouts",
        "observations actions rewards terminations truncations",
        "obs actions rewards terminateds truncateds",
        "observations actions rewards dones timeouts",
    )
    def test_the_usual_names(self, names):
        found = _read(dict(zip(names.split(), [*_ROWS.values(), [0, 1, 0], [0, 0, 1]])))
        assert_equal([found.rows, found.lengths, found.has_end], [_ROWS, [2, 1], [True, True]])

    def test_leaves_by_the_exports_names_by_their_own_or_as_given(self):
        seen = {"joint angle": Spec((2, 2)), "price": Spec(), "reward": Spec(), "none": Spec((0,))}
        fields = {"observation": seen, "action": (Spec(), Spec((11,))), "log_prob": _NUMBER}
        rows = {"observation/joint.x20.angle": [[1, 2, 3, 4]], "Price": [5], "reward": [0]}
        rows |= {f"a_1_{i}": [i] for i in range(11)} | {"a_0": [7], "earlier": [6], "p": [0.5]}
        columns = {"observation": {"reward": "earlier"}, "action": "a", "propensity": "p"}
        seen = {"joint angle": [[[1, 2], [3, 4]]], "price": [5], "reward": [6], "none": [[]]}
        assert_equal(
            _read(rows, columns, fields).rows,
            {"observation": seen, "action": ([7], [np.arange(11)]), "log_prob": np.log([0.5])},
        )
        with self.assertRaisesRegex(ValueError, "'observation/reward' is missing"):
            _read(rows, columns | {"observation": {}}, fields)

    @parameterized.parameters(
        ({"rewrad": "reward"}, "'rewrad' is no field"),
        ({"episode_id": "action"}, "'episode_id' is no field"),
        ({"done": "clicks"}, "row 2 .*expected 0 or 1, got 2"),
        ({"reward": "gain"}, "'gain' is missing"),
        ({"time": "reward"}, "no `episode`"),
        (["obs_0"], "expected a dict"),
    )
    def test_mistaken_columns(self, columns, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            _read(_numbered(3, clicks=[0, 1, 2]), columns)

    def test_a_column_that_looks_like_a_mark_is_named_or_skipped(self):
        rows = _numbered(3, game_over=[0, 1, 1])
        assert_equal(_read(rows, {"done": "game_over"}).lengths, [2, 1])
        assert_equal(_read(rows, {"game_over": None}).lengths, [1, 1, 1])

    def test_an_action_is_not_taken_from_the_observation_s_column(self):
        fields = {"observation": {"speed": Spec()}, "action": {"speed": Spec()}}
        rows = {"speed": [1], "wanted": [2]}
        with self.assertRaisesRegex(ValueError, "'speed' would be both"):
            _read(rows, fields=fields)
        assert_equal(_read(rows, {"action/speed": "wanted"}, fields).rows["action"], {"speed": [2]})

    @parameterized.parameters(1, 3)
    def test_a_buffer_with_an_axis_of_environments(self, envs):
        shapes = {"observations": (2,), "actions": (1,), "rewards": (), "dones": ()}
        rows = {name: np.zeros((5, envs, *shape), int) for name, shape in shapes.items()}
        with self.assertRaisesRegex(ValueError, "Stable-Baselines3's buffers"):
            _read(rows)
        rows = {name: x.reshape(-1, *x.shape[2:]) for name, x in rows.items()}
        rows["env_id"] = np.tile(np.arange(envs), 5)
        assert_equal(_read(rows, {"episode": "env_id"}).lengths, [5] * envs)

    def test_a_data_frame(self):
        class Frame:  # Importing pandas would slow every test's import of Keras.
            index = types.SimpleNamespace(names=[None, "action"])
            columns = ["obs_0", "obs_1", "reward"]

            def reset_index(self, levels):
                self.columns = levels + self.columns
                return self

            def __getitem__(self, name):
                return pyarrow.array(_numbered(3)[name])

        for source in (Frame(), pyarrow.table(_numbered(3))):
            assert_equal(_read(source).rows["action"], [0, 1, 2])
        prices = pyarrow.table(_numbered(1, reward=[decimal.Decimal("1.25")]))
        assert_equal(_read(prices).rows["reward"], [1.25])

    def test_rlds_has_a_last_row_that_is_no_step_unless_it_pays(self):
        steps = _numbered(6, is_first=[1, 0, 0] * 2, is_last=[0, 0, 1] * 2, is_terminal=[0] * 6)
        self.assertEqual([x[0] for x in _episodes(_blocks(steps))], [[0, 1, 2], [3, 4, 5]])
        steps |= {"reward": [1, 1, 0] * 2, "is_terminal": [0, 0, 1, 0, 1, 1]}
        episodes = tf.data.Dataset.from_tensor_slices(steps).batch(3)
        episodes = episodes.map(lambda x: {"steps": tf.data.Dataset.from_tensor_slices(x)})
        self.assertEqual(_episodes(_blocks(episodes)), [([0, 1], True, True), ([3, 4], True, True)])


class OrderTest(_WithFiles):
    @parameterized.parameters(
        ([1, 0, 0, 1],), ([f"2026-01-0{day}T08:00:00+01:00" for day in (9, 2, 1, 3)],)
    )
    def test_an_id_and_a_time_put_rows_in_order(self, times):
        rows = _numbered(4, episode_id=["a", "b", "a", "b"], timestamp=times)
        self.assertEqual(_episodes(_blocks(rows)), [([1, 3], True, True), ([2, 0], True, True)])
        found = _episodes(_blocks(rows | {"terminated": [1, 0, 0, 0]}))
        self.assertEqual(found, [([1, 3], True, False), ([2, 0], True, True)])

    def test_times_in_two_units_are_compared(self):
        for name, day, unit in (("a", "01", "ns"), ("b", "02", "ms")):
            rows = _numbered(1, episode=[0], time=np.array([f"2026-01-{day}"], f"M8[{unit}]"))
            rows["action"] = [int(day)]
            pyarrow.parquet.write_table(pyarrow.table(rows), self.folder / f"{name}.parquet")
        assert_equal(_read(self.folder).rows["action"], [1, 2])

    def test_a_large_id_is_the_same_in_any_kind_of_file(self):
        rows = _numbered(4, episode_id=2**62 + np.array([0, 1, 1, 0]), t=[0, 0, 1, 1])
        pyarrow.csv.write_csv(pyarrow.table(rows)[:2], self.folder / "a.csv")
        pyarrow.parquet.write_table(pyarrow.table(rows)[2:], self.folder / "b.parquet")
        self.assertEqual([x[0] for x in _episodes(_blocks(self.folder))], [[0, 3], [1, 2]])

    def test_a_step_counter_shows_a_missing_start(self):
        found = _read(_numbered(6, eps_id=[7, 7, 8, 8, 9, 9], t=[4, 5, 0, 1, 0, 1]))
        assert_equal(found.has_start, [False, True, True])

    @parameterized.parameters(
        ({"episode": [0, 1, 0, 1]}, "row 2 .*no time orders them"),
        ({"episode": [0, 0, 0, 0], "t": [0, 1, 0, 1]}, "row 2 .*the same time"),
        ({"episode": [0, 0, 0, 0], "t": [0, 1, 2, 4]}, "row 3 .*step before it"),
        ({"episode": ["a", "a", None, "b"]}, "episode: row 2 is blank"),
        ({"episode": [0, 0, 1, np.nan]}, "episode: row 3 is blank"),
        ({"episode": [0, 0, 0, 0], "time": ["1/2/2026"] * 4}, "ISO date"),
    )
    def test_an_order_that_cannot_be_known(self, columns, message):
        with self.assertRaisesRegex(ValueError, message):
            _read(_numbered(4, **columns))

    @hypothesis.settings(
        max_examples=100 if suite.IS_LONG else 25, deadline=None, derandomize=True, database=None
    )
    @hypothesis.given(
        strategies.lists(strategies.integers(1, 9), min_size=20, max_size=40),
        strategies.sampled_from(["", "first", "done", "first done", "episode", "episode t done"]),
        strategies.booleans(),
        strategies.integers(1, 2),
    )
    def test_blocks_and_workers_get_whole_episodes_once(self, lengths, marks, is_open, workers):
        ids, count = np.repeat(np.arange(len(lengths)), lengths), sum(lengths)
        times, done = np.concatenate(list(map(np.arange, lengths))), np.diff(ids, append=-1) != 0
        done[-1] = not is_open
        every = {"first": times == 0, "done": done, "episode": ids, "t": times}
        rows = _numbered(count, **{name: every[name] for name in marks.split()})
        table = pyarrow.table(rows)
        if "t" in rows:
            table = table.take(np.random.default_rng(0).permutation(count))
        # Workers that share the files out would cut an episode that spans two.
        paths = [self.folder / f"{n}.csv" for n in range(1 if workers > 1 and marks else 2)]
        for path, part in zip(paths, np.array_split(np.arange(count), len(paths))):
            pyarrow.csv.write_csv(table.take(part), path)
        with (
            mock.patch.object(piles, "BLOCK_BYTES", 2500),
            mock.patch.object(csv_file, "_BATCH_BYTES", 100),
        ):
            found = [x for n in range(workers) for x in _blocks(paths, worker=n, workers=workers)]
        self.assertGreater(len(found), 2)
        self.assertEqual(_episodes(found), _episodes(_blocks(rows)))

    def test_each_block_is_an_even_sample_and_a_worker_opens_only_its_files(self):
        paths = [self.folder / f"{n}.parquet" for n in range(2)]
        pyarrow.parquet.write_table(pyarrow.table(_numbered(4000)), paths[0])
        self.write("Not Parquet", paths[1].name)
        with mock.patch.object(piles, "BLOCK_BYTES", 200_000):
            actions = [x.rows["action"] for x in _blocks(paths, worker=0, workers=2)]
        self.assertLen(actions, 6)
        assert_allclose([[x.mean() / 4000, (x % 2).mean()] for x in actions], 0.5, atol=0.03)


if __name__ == "__main__":
    absltest.main()
