"""Behavioural cloning: maximum likelihood on logged actions."""

from __future__ import annotations

import dataclasses
import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tree

from tfpolicies._core import training
from tfpolicies._core.layout import Layout
from tfpolicies._system import compat, migrations
from tfpolicies._system.validation import such_that
from tfpolicies.learners import defaults, replicas, requirements
from tfpolicies.learners.cloning import cutting, loss, noise
from tfpolicies.learners.cloning.output_units import OutputUnits
from tfpolicies.learners.learner import Learner, Metrics
from tfpolicies.learners.optimizer import OptimizerLike
from tfpolicies.learners.settings import Count, Positive, Settings, Weight
from tfpolicies.networks.trunk import hold_if_trained
from tfpolicies.policies.latent import LatentPolicy
from tfpolicies.policies.policy import Policy
from tfpolicies.replay import logs as reading
from tfpolicies.replay.logs import Logs, Source
from tfpolicies.runs.callbacks import Callback, checked
from tfpolicies.runs.log import Row
from tfpolicies.specs import Array, Nest, Spec

# At a constant rate the last few updates alone can double the error, so the default rate falls.
_FULL_RATE_STEPS, _LEAST_RATE_SHARE = 100, 0.2
_BELOW_ONE = such_that("a number from 0 up to, and without, 1", lambda number: 0 <= number < 1)
_MARGIN = such_that("a number above 0 and below 0.5", lambda number: 0 < number < 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CloningSettings(Settings):
    """Adds to `Settings`.

    Attributes:
        learning_rate: Unless you give it or `decay_steps`, it falls as `1 / sqrt(steps)` from the
            100th update on, to a fifth.
        batch_size: The rows in a batch, on each worker.
        held_out: The share of the episodes that is kept for `held_out_loss`, and not trained on.
        margin: An action this near to a bound, as a share of its range, is redrawn within that
            margin for each update. A squashed head could reach the bound itself only at infinity.
        sequence_length: For a policy with memory, longer episodes are cut into pieces, each of
            which starts from the initial state.
        noise_scale: The deviation of fresh Gaussian noise on the floating-point actions of each
            batch, in half widths of their bounds, or in their unit where there are none.
    """

    learning_rate: Positive = 1e-3
    batch_size: Count = 256
    held_out: Annotated[float, _BELOW_ONE] = 0.1
    margin: Annotated[float, _MARGIN] = 0.005
    sequence_length: Count = 128
    noise_scale: Weight = 0.0


class Cloning(Learner):
    """Makes logged actions likely. Each step of `learn` is one update.

    It logs `loss` and `held_out_loss`: the weighted mean of `-log_prob`, or for a `Deterministic`
    head of half the squared error. Dropout and batch normalisation run in training mode.

    Args:
        policy: Any policy with weights. For a `HistoryPolicy` or a `ChunkedPolicy`, windows and
            chunks are cut from the episodes, and the policy inside is fitted to those.
        logs: A `ReplayPool`, a mapping of arrays `[N, ...]`, a finite `tf.data.Dataset` of such
            mappings, or a Minari data set. Each row has an `observation` and an `action`. `first`,
            or `terminated` and `truncated`, mark episodes. They are read once, into memory.
        seed: Seeds the batches, and which episodes are held out.
        weights: How much each row counts, `[N]`. Default: the logs' `weight`, or else 1.
        optimizer: A Keras optimizer or schedule; see `Learner`.
        **settings: Any of `CloningSettings`.
    """

    settings_type = CloningSettings
    settings: CloningSettings
    _balances = True  # False in a run that 0.2 began, which also keeps its constant rate.

    def __init__(
        self,
        policy: Policy,
        logs: Source,
        seed: int = 0,
        *,
        weights: npt.ArrayLike | None = None,
        optimizer: OptimizerLike | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(policy, None, seed, optimizer=optimizer, **settings)
        if "gamma" in settings:
            raise TypeError("gamma: Cloning reads no rewards, so it has nothing to discount.")
        policy = self._fitted
        noise.require_fit(policy, self.settings.noise_scale)
        whole = cutting.cut(self.policy, _read(self.policy, logs, weights))
        longest = self.settings.sequence_length if policy.has_memory else 1
        self._length = min(longest, int(whole.lengths.max()))
        if self._length == 1 < longest and _learns_a_memory(policy):
            raise ValueError(
                "logs: each row is an episode, so the policy's memory could not learn. Log "
                "`first`, or `terminated` and `truncated`. If it is meant, pass sequence_length=1."
            )
        pieces = whole.cut(self._length)
        pieces.require(
            np.isfinite(self._all_losses(pieces)),
            "the policy cannot take its action, which the mask or the bounds rule out",
        )
        self._training, self._held_out = self._split(whole)
        held = 0 if self._held_out is None else len(self._held_out.places)
        # Scoring the held rows must stay a small part of the work.
        self._loop_state.steps_between_rows = max(held // 100, 100)
        self._optimizer = self.make_optimizer(policy.trainable_variables)
        self._units = OutputUnits(policy)
        # Adam would remember the huge first gradients of a head in raw units, and crawl after them.
        self._max_norm = 1.0 if optimizer is None else None
        xla = not policy.has_memory and defaults.suits_xla(policy)
        self._update = self.compile(self._train, xla=xla)

    def learn(  # type: ignore[override]
        self, steps: int, *, callbacks: Sequence[Callback] | None = (), **options: Any
    ) -> Cloning:
        """As `Learner.learn`, for `steps` more updates."""
        callbacks = [Cloning._add_held_out_loss, *checked(callbacks)]
        return super().learn(steps, callbacks=callbacks, **options)

    def iterate(self) -> Metrics:
        logs = self._training
        if not self.steps:
            requirements.require_applied(self.policy)
            hold_if_trained(self.policy)
            self._fitted.update_normalizer(logs.rows["observation"])
            self._units.fit(logs.rows["action"], logs.rows["weight"])
        count = math.ceil(self.settings.batch_size / (len(logs.places) / len(logs.lengths)))
        indices, valid = logs.padded(
            self.random.integers(len(logs.lengths), size=count), self._length
        )
        batch, scale = logs.take(indices), self.settings.noise_scale
        batch["action"] = noise.add(self._fitted, batch["action"], scale, self.random)
        # The mean over all batches is then the weighted mean over all rows.
        share = len(logs.lengths) / (count * self._replicas.workers * self._training_weight)
        batch["weight"] = (batch["weight"] * valid * share).astype(np.float32)
        depths = self.random.random((*indices.shape, self._action_size), np.float32)
        with self._units.scaling_steps():
            return self._update(batch, depths, self._balances)

    def get_state(self) -> dict[str, Any]:
        """How the loss weighs rows, and the units of the heads' steps. Extend it."""
        return {"cloning": {"balances": self._balances, "factors": self._units.factors}}

    def set_state(self, state: Mapping[str, Any], episodes_continue: bool) -> None:
        own = migrations.cloning_state(state, self._units.factors)
        self._balances, self._units.factors = own["balances"], own["factors"]
        self._set_rate()

    def _set_rate(self) -> None:
        share = 1.0
        if self._balances and not ("learning_rate" in self._given or self.settings.decay_steps):
            share = math.sqrt(_FULL_RATE_STEPS / max(self.steps, _FULL_RATE_STEPS))
        self._optimizer_factory.set_rate(self.settings, self.steps, max(share, _LEAST_RATE_SHARE))

    def _configs(self) -> dict[str, str]:
        """With other logs, or another split, it would score rows that it had trained on."""
        return super()._configs() | {"logs": f"the checksum {self._checksum}"}

    @functools.cached_property
    def _checksum(self) -> int:
        leaves = tree.flatten([self._training.rows, self._training.lengths])
        return sum(zlib.crc32(np.ascontiguousarray(leaf).data) for leaf in leaves)

    @property
    def _fitted(self) -> Policy:
        return cutting.innermost(self.policy)

    @property
    def _action_size(self) -> int:
        return sum(spec.size for spec in tree.flatten(self._fitted.action_spec))

    def _split(self, whole: Logs) -> tuple[Logs, Logs | None]:
        """By episode, since neighbouring rows are alike. A lone episode is split by its pieces."""
        logs = whole if len(whole.lengths) > 1 else whole.cut(self._length)
        episodes = len(logs.lengths)
        count = min(math.ceil(self.settings.held_out * episodes), episodes - 1)
        is_held = np.random.default_rng([self._seed, 1]).permutation(episodes) < count
        kept, held = (logs.only(each).cut(self._length) for each in (~is_held, is_held))
        self._training_weight = float(kept.rows["weight"].sum())
        if not self._training_weight:
            raise ValueError("weights: every row that is trained on has the weight 0.")
        return kept, held if held.rows["weight"].any() else None

    def _train(self, batch: dict[str, Nest], depths: tf.Tensor, balances: bool) -> Metrics:
        batch, depths = tree.map_structure(self._replicas.local_part, (batch, depths))
        with tf.GradientTape() as tape:
            with training.training_pass(self.policy) as extra:
                plain, balanced = self._losses(batch, depths, balances)
            total = tf.reduce_sum(batch["weight"] * balanced) + replicas.part_of(extra)
        self._optimizer.minimize(tape, total, self._max_norm if balances else None)
        return {"loss": replicas.total(tf.reduce_sum(batch["weight"] * plain))}

    def _losses(
        self, batch: dict[str, Nest], depths: tf.Tensor, balances: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`[B, T]`. Padding repeats a real row, so it needs no more than a weight of 0."""
        distribution, _ = self._fitted.unroll(batch["observation"], info=batch.get("info"))
        return loss.losses(
            distribution, batch["action"], depths, self.settings.margin, "info" in batch, balances
        )

    def _all_losses(self, logs: Logs) -> Array:
        losses = np.zeros(len(logs.places))
        for indices, valid in logs.blocks():
            halfway = np.full((*indices.shape, self._action_size), 0.5, np.float32)
            rows = tree.map_structure(tf.constant, logs.take(indices))
            losses[indices[valid]] = self._losses(rows, halfway)[0].numpy()[valid]
        return losses

    def _add_held_out_loss(self, metrics: Row) -> None:
        if self._held_out is not None:
            losses, weights = self._all_losses(self._held_out), self._held_out.rows["weight"]
            metrics["held_out_loss"] = float(np.average(losses, weights=weights))


def _learns_a_memory(policy: Policy) -> bool:
    """Whether a network in it has a state, unlike a wrapper or a held latent."""
    inner = policy.sub_policies
    return any(map(_learns_a_memory, inner)) if inner else policy.has_memory


def _require_greedy_latents(policy: Policy) -> None:
    """Without logged latents, gradients pass through the greedy one, which must be what acts."""
    parts = [each for each in compat.all_layers(policy) if isinstance(each, LatentPolicy)]
    for part in parts:
        is_discrete = not all(spec.is_continuous for spec in tree.flatten(part.encoder.action_spec))
        if is_discrete and part.mode != "given" and part.encoder.trainable_variables:
            raise ValueError(
                "logs: they have no `info` with the latents, without which the encoder of a "
                "discrete latent cannot learn. Log each step's info, or freeze the encoder."
            )
        if part.needs_info:
            raise ValueError(
                "logs: they have no `info` with the latents, without which only the greedy latent "
                "can learn, and this policy samples. Log each step's info, or train and use "
                "policy.with_mode('mean'), which shares its weights."
            )


def _read(policy: Policy, source: Source, weights: npt.ArrayLike | None) -> Logs:
    """The rows with actions in working dtypes, and each with a `weight`."""
    source = reading.columns(source, policy.observation_spec)
    working = policy.caller.working
    fields = {"observation": policy.observation_spec, "action": policy.action_spec}
    if weights is None and reading.field(source, "weight") is not None:
        fields["weight"] = Spec((), np.float64)
    has_latent = cutting.innermost(policy).traits().has_latent
    if has_latent and "latent" in (reading.field(source, "info") or ()):
        fields["info"] = policy.info_spec
    elif has_latent:
        _require_greedy_latents(policy)
    logs = reading.read(source, fields)
    count = len(logs.places)
    if weights is not None:
        (given,), shape = Layout(Spec((), np.float64), "weights").arrays(weights)
        if shape != (count,):
            raise ValueError(
                f"weights: expected one for each of {count} rows, got the shape {shape}."
            )
        logs.rows["weight"] = given[logs.places]
    weight = logs.rows.setdefault("weight", np.ones(count))
    logs.require((weight >= 0) & (weight < np.inf), "expected a finite weight from 0 up", weight)
    # Observations keep their digits, so that a normaliser can see what float32 would lose.
    for name in logs.rows.keys() & {"action", "info"}:
        logs.rows[name] = working[name].unflatten(working[name].arrays(logs.rows[name])[0])
    return logs
