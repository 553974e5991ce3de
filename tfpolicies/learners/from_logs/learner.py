"""The base of the learners that draw their batches from logs, a block of which is in memory."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import numpy as np
import numpy.typing as npt
import tree

from tfpolicies._core.layout import Layout
from tfpolicies._system.validation import such_that
from tfpolicies.learners.learner import Learner
from tfpolicies.learners.settings import Count, Positive, Settings
from tfpolicies.replay.logs import Logs, Reader
from tfpolicies.runs.callbacks import Callback, checked
from tfpolicies.runs.log import Row
from tfpolicies.specs import Array, Nest, Space, Spec

# At a constant rate the last few updates alone can double the error, so the default rate falls.
_FULL_RATE_STEPS, _LEAST_RATE_SHARE = 100, 0.2
_SHARED_NUMBERS = 2**22  # About so many go from each worker to the others, for statistics.
_BELOW_ONE = such_that("a number from 0 up to, and without, 1", lambda number: 0 <= number < 1)
_Self = TypeVar("_Self", bound="LogLearner")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    """Adds to `Settings`.

    Attributes:
        learning_rate: Unless you give it or `decay_steps`, it falls as `1 / sqrt(steps)` from the
            100th update on, to a fifth.
        batch_size: The rows in a batch, on each worker.
        held_out: The share of the episodes that is kept for `held_out_loss`, and not trained on.
            Of large files, it is a share of the first block.
        sequence_length: For a network with memory, longer episodes are cut into pieces, each of
            which starts from the initial state.
    """

    learning_rate: Positive = 1e-3
    batch_size: Count = 256
    held_out: Annotated[float, _BELOW_ONE] = 0.1
    sequence_length: Count = 128


class LogLearner(Learner):
    """Each step of `learn` is one update. Under a strategy, the workers share the files out.

    The blocks take turns, each for as many updates as it has batches. The number of steps says
    whose turn it is, so a checkpoint needs no more to resume exactly.
    """

    settings: LogSettings
    _rate_falls = True

    def learn(  # type: ignore[override]
        self: _Self, steps: int, *, callbacks: Sequence[Callback] | None = (), **options: Any
    ) -> _Self:
        """As `Learner.learn`, for `steps` more updates."""
        callbacks = [LogLearner._add_held_out_loss, *checked(callbacks)]
        return super().learn(steps, callbacks=callbacks, **options)

    def _prepared(self, logs: Logs) -> Logs:
        """A block's whole episodes as the updates need them. Each row has a `weight`."""
        raise NotImplementedError

    def _require_rows(self, pieces: Logs) -> None:
        """Sees each block once, before any update."""

    def _plain_losses(self, rows: dict[str, Nest]) -> Array:
        """The losses `[B, T]` of such rows, with no randomness."""
        raise NotImplementedError

    def _read(
        self,
        reader: Reader,
        fields: dict[str, Space],
        has_memory: bool,
        needs_marks: bool,
        weights: npt.ArrayLike | None = None,
    ) -> None:
        """Goes through the logs once, to check and to measure them.

        Args:
            reader: The logs.
            fields: The specs of what to read from each row, besides any weight.
            has_memory: Whether batches hold sequences.
            needs_marks: Whether misread episodes would change what is learned.
            weights: The rows', in place of the logs' own.
        """
        if weights is None and reader.has("weight"):
            fields = fields | {"weight": Spec((), np.float64)}
        worker, workers = self._replicas.worker, self._replicas.workers
        self._blocks = reader.read(fields, needs_marks, worker, workers)
        self._weights = None if weights is None else _row_weights(weights, reader)
        self._length = self.settings.sequence_length if has_memory else 1
        self._longest, self._rows, weight, checksum = 0, np.zeros(len(self._blocks), int), 0.0, 0
        for index in reversed(range(len(self._blocks))):  # The first stays in memory.
            whole = self._load(index)
            self._require_rows(whole.cut(self._length))
            kept, self._held_out = self._split(whole, index)
            self._loaded = {index: kept}
            self._longest = max(self._longest, int(whole.lengths.max()))
            self._rows[index], weight = len(kept.places), weight + kept.rows["weight"].sum()
            leaves = tree.flatten([kept.rows, kept.lengths])
            checksum += sum(zlib.crc32(np.ascontiguousarray(leaf).data) for leaf in leaves)
        if len(self._blocks) == 1:
            self._blocks = []  # It is never loaded again.
        totals, checksums = self._replicas.gather(np.array([[weight, checksum]])).T
        self._weight, self._checksum = float(totals.sum()), int(sum(set(checksums)))
        if not self._weight:
            raise ValueError("weights: every row that is trained on has the weight 0.")
        self._turn_ends = np.cumsum(-(-self._rows // self.settings.batch_size))
        held = 0 if self._held_out is None else len(self._held_out.places)
        # Scoring the held rows must stay a small part of the work.
        self._loop_state.steps_between_rows = max(held // 100, 100)

    def _load(self, index: int) -> Logs:
        logs = self._blocks[index]()
        weight = logs.rows.get("weight", np.ones(len(logs.places)))
        weight = weight if self._weights is None else self._weights[logs.places]
        logs.require(
            (weight >= 0) & (weight < np.inf), "expected a finite weight from 0 up", weight
        )
        return self._prepared(dataclasses.replace(logs, rows=logs.rows | {"weight": weight}))

    def _split(self, whole: Logs, index: int) -> tuple[Logs, Logs | None]:
        """By episode, since neighbouring rows are alike. A lone episode is split by its pieces."""
        logs = whole if len(whole.lengths) > 1 else whole.cut(self._length)
        if index:
            return logs.cut(self._length), None
        episodes = len(logs.lengths)
        count = min(math.ceil(self.settings.held_out * episodes), episodes - 1)
        is_held = np.random.default_rng([self._seed, 1]).permutation(episodes) < count
        kept, held = (logs.only(each).cut(self._length) for each in (~is_held, is_held))
        return kept, held if held.rows["weight"].any() else None

    def _block(self) -> Logs:
        """The pieces that this step draws from."""
        index = int(np.searchsorted(self._turn_ends, self.steps % self._turn_ends[-1], "right"))
        if index not in self._loaded:
            self._loaded.clear()  # First, so that two are never in memory.
            self._loaded[index], _ = self._split(self._load(index), index)
        return self._loaded[index]

    def _batch(self) -> dict[str, Nest]:
        """Rows `[B, T]`, whose weights make a sum over them an estimate of the mean over all."""
        if worker := self._replicas.worker:  # A checkpoint has only the chief's generator.
            self.random = np.random.default_rng([self._seed, worker, 0, self.steps])
        logs = self._block()
        pieces, rows = len(logs.lengths), len(logs.places)
        count = math.ceil(self.settings.batch_size / (rows / pieces))
        chosen = self.random.integers(pieces, size=count)
        indices, valid = logs.padded(chosen, min(self._length, self._longest))
        batch, share = logs.take(indices), pieces / (count * self._weight)
        share *= self._rows.sum() / rows
        batch["weight"] = (batch["weight"] * valid * share).astype(np.float32)
        return batch

    def _typical_rows(self) -> dict[str, Nest]:
        """Rows `[N, ...]` for statistics, the same on all workers."""
        logs = self._block()
        if self._replicas.workers == 1:
            return logs.rows
        count = _SHARED_NUMBERS // sum(leaf[0].size for leaf in tree.flatten(logs.rows)) + 1
        count = int(min(count, *self._replicas.gather(np.array([len(logs.places)]))))
        chosen = np.linspace(0, len(logs.places), count, endpoint=False).astype(int)
        return self._replicas.gather(logs.take(chosen))

    def _all_losses(self, logs: Logs) -> Array:
        losses = np.zeros(len(logs.places))
        for indices, valid in logs.batches():
            losses[indices[valid]] = self._plain_losses(logs.take(indices))[valid]
        return losses

    def _add_held_out_loss(self, metrics: Row) -> None:
        if self._held_out is not None:
            losses, weights = self._all_losses(self._held_out), self._held_out.rows["weight"]
            metrics["held_out_loss"] = float(np.average(losses, weights=weights))

    def _set_rate(self) -> None:
        share = 1.0
        if self._rate_falls and not ("learning_rate" in self._given or self.settings.decay_steps):
            share = math.sqrt(_FULL_RATE_STEPS / max(self.steps, _FULL_RATE_STEPS))
        self._optimizer_factory.set_rate(self.settings, self.steps, max(share, _LEAST_RATE_SHARE))

    def _configs(self) -> dict[str, str]:
        """With other logs, or another split, it would score rows that it had trained on."""
        return super()._configs() | {"logs": f"the checksum {self._checksum}"}


def _row_weights(weights: npt.ArrayLike, reader: Reader) -> Array:
    if reader.paths:
        raise ValueError("weights: for files, name a column: read_logs(..., {'weight': name}).")
    (given,), shape = Layout(Spec((), np.float64), "weights").arrays(weights)
    if shape != (reader.count,):
        raise ValueError(
            f"weights: expected one for each of {reader.count} rows, got the shape {shape}."
        )
    return given
