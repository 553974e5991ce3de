"""A run's directory: who may write to it, what may be replaced, and which policy it stands for."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import pathlib
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterator

import filelock

from tfpolicies._system import files
from tfpolicies.runs import archive

CONFIG, TABLE, SCORE, CHECKPOINT = "run.json", "metrics.csv", "score.json", "checkpoint.zip"
_WEIGHTS = "model.weights.h5"  # The member of a policy file.


class Run:
    """The files of one run, whether Python or the command makes it. It is also a path.

    Attributes:
        path: The directory, which need not exist.
        config: What the command was asked to train; a run that was made in Python has none.
        checkpoint: Everything that training depends on.
        best: The policy with the highest score of any evaluation.
        policy: The command's final policy; `export` holds its versions, and `init` its first.
    """

    def __init__(self, directory: files.PathLike) -> None:
        self.path = path = files.expand(directory)
        self.checkpoint, self.best = path / CHECKPOINT, path / "best.keras"
        self.table, self.curve, self.events = path / TABLE, path / "curve.png", path / "tensorboard"
        self.config, self.score = path / CONFIG, path / SCORE
        self.init, self.policy = path / "init.keras", path / "policy.keras"
        self.export = path / "export"
        self._lock: filelock.BaseFileLock | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other writers out. This object may enter again; the lock ends with its process.

        Raises:
            FileExistsError: Another run holds the directory.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock or filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(
                f"{self.path} is in use by another run. Stop that, or choose another directory."
            ) from None
        try:
            yield
        finally:
            if self._lock.lock_counter == 1:
                with contextlib.suppress(OSError):
                    os.unlink(self._lock.lock_file)
            self._lock.release()

    def has_begun(self) -> bool:
        """Whether it holds anything that a new run would replace."""
        kept = self.config, self.checkpoint, self.table, self.best, self.policy, self.export
        return any(path.exists() for path in kept)

    def require_nothing_to_lose(self, known: Collection[int] | None = None) -> None:
        """Raises `FileExistsError` if training here would replace work that it does not go on from.

        Args:
            known: The `archive.fingerprint` of each checkpoint that the learner wrote or started
                from; `None` if it is about to restore this one.
        """
        if not self.checkpoint.exists():
            published = [self.policy, self.export] if self.config.exists() else []
            for path in filter(os.path.exists, [self.best, *published]):
                raise FileExistsError(
                    f"{self.path} has no {CHECKPOINT}, and starting again would replace its "
                    f"trained {path.name}. Put the checkpoint back, or choose another directory."
                )
        elif known is not None and archive.fingerprint(self.checkpoint) not in known:
            raise FileExistsError(
                f"{self.path} holds a run that this learner does not go on from; restore its "
                f"{CHECKPOINT}, or choose another directory."
            )

    def tidy(self) -> None:
        """Drops what a killed run half wrote, and moves aside a log that no checkpoint holds."""
        for path in self.path.glob(f"{files.PARTIAL}*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        has_rows = self.table.exists() and len(self.table.read_bytes().splitlines()) > 1
        if has_rows and not self.checkpoint.exists():
            names = (self.table.with_suffix(f".{number}.csv") for number in itertools.count(1))
            self.table.rename(next(name for name in names if not name.exists()))

    def latest_policy(self) -> pathlib.Path:
        """The file with the policy that has trained longest, however the directory was copied."""
        order = [self.policy] if self.is_published() else [self.checkpoint, self.policy, self.best]
        for path in filter(os.path.isfile, order):
            return path
        raise FileNotFoundError(
            f"{self.path} holds no policy yet: expected {self.policy.name}, {CHECKPOINT} or "
            f"{self.best.name}."
        )

    def is_published(self) -> bool:
        """Whether the final policy has the checkpoint's weights, so that no training came after."""
        if not (self.policy.is_file() and self.checkpoint.is_file()):
            return self.policy.is_file()
        try:
            trained = {each.tobytes() for each in archive.policy_weights(self.checkpoint)}
        except ValueError:  # It is damaged, so the final policy is the latest that there is.
            return True
        return trained <= _weights(self.policy)

    def best_score(self, name: str, default: float) -> float:
        """The metric `name` of the best policy; `default` if it has only ever been the return."""
        try:
            with zipfile.ZipFile(self.best) as file:
                scores = json.loads(file.comment or "{}") or {"eval_return": default}
        except (ValueError, zipfile.BadZipFile) as error:
            raise FileExistsError(
                f"{self.best} is damaged ({error}). Move it away first."
            ) from None
        if name not in scores:
            raise FileExistsError(
                f"{self.best} was chosen by {min(scores)}, which does not compare with {name}. "
                "Move it away first."
            )
        return scores[name]

    def replace_best(
        self, write: Callable[[pathlib.Path], object], name: str, score: float
    ) -> None:
        """The score goes into the file, so that neither a kill nor a rollback can part the two."""
        with files.atomic_path(self.best) as scratch:
            write(scratch)
            with zipfile.ZipFile(scratch, "a") as file:
                file.comment = json.dumps({name: score}).encode()


def _weights(policy: pathlib.Path) -> set[bytes]:
    """The bytes of each array in a policy file; none if it is damaged."""
    import h5py

    found: set[bytes] = set()

    def add(_: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.dtype.kind in "biuf":
            found.add(item[...].tobytes())

    with contextlib.suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(policy) as file:
        with h5py.File(io.BytesIO(file.read(_WEIGHTS))) as weights:
            weights.visititems(add)
    return found
