"""Each kind of source as a table: named columns, which come a batch of rows at a time."""

from __future__ import annotations

import contextlib
import pathlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tree

from tfpolicies._core.partial import part_of
from tfpolicies._system import extras
from tfpolicies.replay.logs import csv_file
from tfpolicies.specs import Nest

_INFINITE = -1  # `tf.data.INFINITE_CARDINALITY`; TensorFlow is imported only for TFRecord.
_BATCH_BYTES, _MOST_ROWS, _DATASET_ROWS = 2**23, 2**16, 1024


class Table(NamedTuple):
    """Columns by name.

    Attributes:
        names: Those of all the columns.
        batches: Given the columns to read, and those of them that are labels, yields their rows.
    """

    names: list[str]
    batches: Callable[[Collection[str], Collection[str]], Iterable[Mapping[str, Nest]]]


def of_mapping(rows: Mapping[str, Nest]) -> Table:
    return Table([name for name in rows if rows[name] is not None], lambda *_: [rows])


def of_frame(frame: Any) -> Table:
    """For a DataFrame of pandas or Polars, or a table of pyarrow."""
    if hasattr(type(frame), "reset_index"):  # An index with a name is a column, such as an id.
        frame = frame.reset_index([x for x in frame.index.names if x and x not in frame.columns])
    names = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    return Table(names, lambda used, _: [{name: frame[name].to_numpy() for name in used}])


def of_dataset(dataset: Any, is_batched: Callable[[Mapping[str, Nest]], bool]) -> Table:
    """For a `tf.data.Dataset` of rows, of batches, or of RLDS's episodes."""
    if int(dataset.cardinality()) == _INFINITE:
        raise ValueError(
            "logs: this data set never ends, and logs are read whole. Leave out its repeat(), or "
            "pass the pool that it draws from."
        )
    spec = dataset.element_spec
    if not isinstance(spec, Mapping):
        raise ValueError(f"logs: expected a data set of dicts, got one of {spec}.")
    if hasattr(spec.get("steps"), "element_spec"):
        return of_dataset(dataset.flat_map(lambda episode: episode["steps"]), is_batched)

    def batches(used: Collection[str], _: object) -> Iterator[Mapping[str, Nest]]:
        rows = dataset.map(lambda row: {name: row[name] for name in used})
        return (rows if is_batched(spec) else rows.batch(_DATASET_ROWS)).as_numpy_iterator()

    return Table(list(spec), batches)


def of_minari(dataset: Any, observation: Nest) -> Table:
    """The episodes of a `MinariDataset`, less each one's final observation."""

    def batches(*_: object) -> Iterator[Mapping[str, Nest]]:
        for episode in dataset.iterate_episodes():
            seen, times = part_of(episode.observations, observation), np.arange(len(episode))
            seen = tree.map_structure(lambda leaf: leaf[:-1], seen)
            columns = seen, episode.actions, episode.rewards, times == 0, times[::-1] == 0
            yield dict(zip(names, columns))

    names = ["observation", "action", "reward", "first", "done"]
    return Table(names, batches)


def opener(path: pathlib.Path) -> Callable[[pathlib.Path], Table]:
    """The function that opens a file, by its name, which may go on as in `a.tfrecord-00001`."""
    kinds = {"csv": _csv, "tsv": _csv, "txt": _csv, "parquet": _parquet, "pq": _parquet}
    kinds |= {"tfrecord": _tfrecord, "tfrecords": _tfrecord}
    # Not `a.csv.bak`, whose rows would count twice.
    found = re.search(rf"\.({'|'.join(kinds)})([-_.](\d+|of|gz|bz2|zst))*$", path.name.lower())
    if not found:
        raise ValueError(f"{path}: expected the name of a .csv, .tsv, .parquet or .tfrecord file.")
    return kinds[found[1]]


def _csv(path: pathlib.Path) -> Table:
    extras.require("arrow", "Reading CSV", "pyarrow")
    with _naming(path):
        file = csv_file.CsvFile(path)

    def batches(used: Collection[str], labels: Collection[str]) -> Iterator[Mapping[str, Nest]]:
        with _naming(path):
            yield from file.batches(used, labels)

    return Table(file.names, batches)


def _parquet(path: pathlib.Path) -> Table:
    extras.require("arrow", "Reading Parquet", "pyarrow.parquet")
    import pyarrow
    import pyarrow.parquet

    def flattened(table: Any) -> Any:
        has_structs = any(map(pyarrow.types.is_struct, table.schema.types))
        return flattened(table.flatten()) if has_structs else table

    def array(column: Any) -> Any:
        """Lists of one length become an axis. NumPy's own way makes an object of each."""
        if "list" in type(column.type).__name__.lower() and not column.null_count:
            lengths = column.value_lengths().to_numpy()
            if np.all(lengths == lengths[0]) and lengths[0]:
                values = array(column.flatten())
                return values.reshape(len(column), -1, *values.shape[1:])
        return column.to_numpy(zero_copy_only=False)

    def batches(used: Collection[str], _: object) -> Iterator[Mapping[str, Nest]]:
        options = {"buffer_size": 2**16, "pre_buffer": False}
        with _naming(path), pyarrow.parquet.ParquetFile(path, **options) as file:
            about = file.metadata
            groups = list(map(about.row_group, range(about.num_row_groups)))
            size = sum(8 * x.column(n).num_values for x in groups for n in range(x.num_columns))
            rows = np.clip(_BATCH_BYTES * about.num_rows // (size + 1), 1, _MOST_ROWS)
            for batch in file.iter_batches(int(rows), columns=list(used), use_threads=False):
                table = flattened(pyarrow.table(batch))
                yield {name: array(table[name].chunk(0)) for name in used}

    with _naming(path):
        names = flattened(pyarrow.parquet.read_schema(path).empty_table()).column_names
    return Table(names, batches)


def _tfrecord(path: pathlib.Path) -> Table:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    errors = tf.errors.OpError, DecodeError
    records = tf.data.TFRecordDataset(str(path), "GZIP" if path.suffix.lower() == ".gz" else "")
    with _naming(path, *errors):
        first = next(records.as_numpy_iterator(), b"")
        features = tf.train.Example.FromString(first).features.feature

    def like_the_first(name: str) -> Any:
        kind = features[name].WhichOneof("kind") or "float_list"
        dtype = {"float_list": tf.float32, "int64_list": tf.int64, "bytes_list": tf.string}[kind]
        size = len(getattr(features[name], kind).value)
        return tf.io.FixedLenFeature([size] if size > 1 else [], dtype)

    def batches(used: Collection[str], _: object) -> Iterator[Mapping[str, Nest]]:
        wanted = {name: like_the_first(name) for name in used}
        with _naming(path, *errors):
            for batch in records.batch(np.clip(_BATCH_BYTES // len(first), 1, _MOST_ROWS)):
                yield {name: x.numpy() for name, x in tf.io.parse_example(batch, wanted).items()}

    return Table(sorted(features), batches)


@contextlib.contextmanager
def _naming(path: pathlib.Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns a library's complaint about a file into a `ValueError` that names the file."""
    errors += ValueError, OSError
    try:
        yield
    except errors as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = re.sub(r"\{\{.*?\}\} ?| \[Op:.*", "", getattr(error, "message", str(error)))
        raise ValueError(f"{path}: {cause.strip().rstrip('.')}.") from None
