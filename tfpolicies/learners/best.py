"""`best.keras`: the policy with the highest evaluation score in a run's history."""

from __future__ import annotations

import math
import pathlib
import shutil

from tfpolicies._system import files
from tfpolicies.learners.table import Rows
from tfpolicies.policies import saving
from tfpolicies.policies.policy import Policy

FILE, SCORE = "best.keras", "eval_return"


class Best:
    """Keeps the file in step with the checkpoint, wherever a kill falls.

    A better policy waits under another name until a checkpoint holds its score. A resumed run
    publishes one that its history knows of, and drops one that it does not.

    Attributes:
        waiting: The file of a policy that needs a checkpoint, and then `publish`.
    """

    def __init__(self, folder: pathlib.Path, history: Rows) -> None:
        self._folder = folder
        self.waiting: pathlib.Path | None = None
        scored = [row for row in history if SCORE in row]
        for path in list(folder.glob(".best-*.keras")):
            if scored and path == self._waiting_path(scored[-1]["steps"]):
                self.waiting = path
                self.publish()
            else:
                path.unlink()
        # In a new directory, the policies that earned the old scores are not to be had.
        scores = [row[SCORE] for row in scored] if (folder / FILE).exists() else []
        self._score = max(scores, default=-math.inf)

    def offer(self, policy: Policy, steps: int, score: float) -> None:
        """Sets the policy aside if its score is the highest so far."""
        if score > self._score:
            saving.save(policy, self._waiting_path(steps))
            self.waiting, self._score = self._waiting_path(steps), score

    def publish(self) -> None:
        """Call this after each checkpoint."""
        if self.waiting is not None:
            with files.atomic_path(self._folder / FILE) as scratch:
                shutil.copyfile(self.waiting, scratch)
            self.waiting.unlink()
            self.waiting = None

    def _waiting_path(self, steps: float) -> pathlib.Path:
        return self._folder / f".best-{steps}.keras"
