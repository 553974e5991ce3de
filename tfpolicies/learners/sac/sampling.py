"""Draws SAC's batches from its pool, and gives the pool their new priorities."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tree

from tfpolicies.learners.sac.settings import SACSettings
from tfpolicies.replay.hindsight import Hindsight
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Array, Nest

# A row that the critics once had right must still come back.
_LEAST_ERROR = 1e-3


@dataclasses.dataclass(frozen=True)
class Sampler:
    """With `has_memory`, a batch holds sequences in place of transitions."""

    pool: ReplayPool
    settings: SACSettings
    hindsight: Hindsight | None
    has_memory: bool

    @property
    def size(self) -> int:
        """The transitions or the sequences in a batch."""
        return max(self.settings.batch_size // self.length, 1)

    @property
    def length(self) -> int:
        """How many steps of each are learned from."""
        return self.settings.sequence_length if self.has_memory else 1

    def draw(
        self, batches: int, noise_size: int, random: np.random.Generator
    ) -> tuple[dict[str, Nest], Array | None]:
        """Batches end to end, and their rows' ids if they need priorities; padding has -1.

        The batches have the `observation`, `action`, `reward`, `discount` and `next_observation`,
        and the `noise` and `next_noise` for an action at each end of a step. Sequences add `valid`
        and each step's `share` in the losses, and priorities add its `importance`.
        """
        if type(self.pool) is ReplayPool or batches == 1:
            rows = self._from_pool(batches * self.size, random)
        else:  # A subclass may arrange each batch, as with a share of demonstrations.
            each = [self._from_pool(self.size, random) for _ in range(batches)]
            rows = tree.map_structure(lambda *leaves: np.concatenate(leaves), *each)
        batch = {name: rows[name] for name in ("observation", "action", "next_observation")}
        batch["reward"], ids = rows["reward"], None
        if self.has_memory:
            discount = self.settings.gamma * np.logical_not(rows["terminated"])
            batch["valid"], share = rows["valid"], rows["share"]
            totals = np.repeat(share.reshape(batches, -1).sum(axis=1), self.size)
            batch["share"] = np.float32(share * (self.settings.batch_size / totals[:, None]))
        else:
            discount = rows["discount"]
        batch["discount"] = discount.astype(np.float32, copy=False)
        if self.settings.priority_exponent:
            weights = rows["weight"].reshape(batches, -1) ** self.settings.importance_exponent
            weights = (weights / weights.mean(axis=1, keepdims=True)).ravel()
            batch["importance"] = np.broadcast_to(weights, discount.T.shape).T.copy()
            ids = rows["row_id"]
            if self.has_memory:
                ids = np.where(share > 0, ids, -1)[:, -self.length :]
        for name in ("noise", "next_noise"):
            batch[name] = random.standard_normal((*discount.shape, noise_size), np.float32)
        return batch, ids

    def set_priorities(self, ids: Array, errors: Array) -> None:
        """Takes the ids that `draw` gave, and the critics' absolute error for each."""
        ids = ids.ravel()
        known = (ids >= 0) & np.isfinite(errors)  # `learn` reports a run that has diverged.
        priorities = (
            errors[known].astype(np.float64) + _LEAST_ERROR
        ) ** self.settings.priority_exponent
        self.pool.set_priorities(ids[known], priorities)

    def _from_pool(self, count: int, random: np.random.Generator) -> dict[str, Nest]:
        settings = self.settings
        options: dict[str, Any] = {
            "recency": settings.recency,
            "prioritized": bool(settings.priority_exponent),
            "hindsight": self.hindsight,
        }
        if self.has_memory:
            return self.pool.random_sequence_batch(
                count, self.length, random, burn_in=settings.burn_in, **options
            )
        return self.pool.random_n_step_batch(
            count, settings.n_step, settings.gamma, random, **options
        )
