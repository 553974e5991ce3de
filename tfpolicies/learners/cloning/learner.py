"""Behavioural cloning: maximum likelihood on logged actions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tree

from tfpolicies._core import training
from tfpolicies._system import compat, migrations
from tfpolicies._system.validation import such_that
from tfpolicies.learners import defaults, replicas, requirements
from tfpolicies.learners.cloning import cutting, loss, noise
from tfpolicies.learners.cloning.output_units import OutputUnits
from tfpolicies.learners.from_logs.learner import LogLearner, LogSettings
from tfpolicies.learners.learner import Metrics
from tfpolicies.learners.optimizer import OptimizerLike
from tfpolicies.learners.settings import Weight
from tfpolicies.networks.trunk import hold_if_trained
from tfpolicies.policies.latent import LatentPolicy
from tfpolicies.policies.policy import Policy
from tfpolicies.replay.logs import Logs, Reader, Source
from tfpolicies.specs import Array, Nest

_MARGIN = such_that("a number above 0 and below 0.5", lambda number: 0 < number < 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CloningSettings(LogSettings):
    """Adds to `LogSettings`.

    Attributes:
        margin: An action this near to a bound, as a share of its range, is redrawn within that
            margin for each update. A squashed head could reach the bound itself only at infinity.
        noise_scale: The deviation of fresh Gaussian noise on the floating-point actions of each
            batch, in half widths of their bounds, or in their unit where there are none.
    """

    margin: Annotated[float, _MARGIN] = 0.005
    noise_scale: Weight = 0.0


class Cloning(LogLearner):
    """Makes logged actions likely. Each step of `learn` is one update.

    It logs `loss` and `held_out_loss`: the weighted mean of `-log_prob`, or for a `Deterministic`
    head of half the squared error. Dropout and batch normalisation run in training mode.

    Observations and actions may be in any units. Each row counts alike for the fit of the action's
    mean, however small a scale is predicted for it, so an easy state does not crowd out the rest.

    Args:
        policy: Any policy with weights. For a `HistoryPolicy` or a `ChunkedPolicy`, windows and
            chunks are cut from the episodes, and the policy inside is fitted to those.
        logs: What `offline.read_logs` takes or returns. Each row has an `observation` and an
            `action`.
        seed: Seeds the batches, and which episodes are held out.
        weights: How much each row counts, `[N]`. Default: the logs' `weight`, or else 1.
            Files can only have that column.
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
        reader = Reader(logs, self.policy.observation_spec)
        fields = _fields(self.policy, reader)
        self._read(reader, fields, policy.has_memory, self.policy.has_memory, weights)
        if self._longest == 1 < self._length and _learns_a_memory(policy):
            raise ValueError(
                "logs: each row is an episode, so the policy's memory could not learn. Log "
                "`first`, or `terminated` and `truncated`. If it is meant, pass sequence_length=1."
            )
        self._optimizer = self.make_optimizer(policy.trainable_variables)
        self._units = OutputUnits(policy)
        # Adam would remember the huge first gradients of a head in raw units, and crawl after them.
        self._max_norm = 1.0 if optimizer is None else None
        xla = not policy.has_memory and defaults.suits_xla(policy)
        self._update = self.compile(self._train, xla=xla)

    def iterate(self) -> Metrics:
        if not self.steps:
            requirements.require_applied(self.policy)
            hold_if_trained(self.policy)
            rows = self._typical_rows()
            self._fitted.update_normalizer(rows["observation"])
            self._units.fit(rows["action"], rows["weight"])
        batch, scale = self._batch(), self.settings.noise_scale
        batch["action"] = noise.add(self._fitted, batch["action"], scale, self.random)
        depths = self.random.random((*batch["weight"].shape, self._action_size), np.float32)
        with self._units.scaling_steps():
            return self._update(batch, depths, self._balances)

    def get_state(self) -> dict[str, Any]:
        """How the loss weighs rows, and the units of the heads' steps. Extend it."""
        return {"cloning": {"balances": self._balances, "factors": self._units.factors}}

    def set_state(self, state: Mapping[str, Any], episodes_continue: bool) -> None:
        own = migrations.cloning_state(state, self._units.factors)
        self._balances, self._units.factors = own["balances"], own["factors"]
        self._rate_falls = self._balances
        self._set_rate()

    @property
    def _fitted(self) -> Policy:
        return cutting.innermost(self.policy)

    @property
    def _action_size(self) -> int:
        return sum(spec.size for spec in tree.flatten(self._fitted.action_spec))

    def _prepared(self, logs: Logs) -> Logs:
        rows, working = dict(logs.rows), self.policy.caller.working
        # Observations keep their digits, so that a normaliser can see what float32 would lose.
        for name in rows.keys() & {"action", "info"}:
            rows[name] = working[name].unflatten(working[name].arrays(rows[name])[0])
        return cutting.cut(self.policy, dataclasses.replace(logs, rows=rows))

    def _require_rows(self, pieces: Logs) -> None:
        pieces.require(
            np.isfinite(self._all_losses(pieces)),
            "the policy cannot take its action, which the mask or the bounds rule out",
        )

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

    def _plain_losses(self, rows: dict[str, Nest]) -> Array:
        halfway = np.full((*rows["weight"].shape, self._action_size), 0.5, np.float32)
        return self._losses(tree.map_structure(tf.constant, rows), halfway)[0].numpy()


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


def _fields(policy: Policy, reader: Reader) -> dict[str, Nest]:
    """The specs of what is to be read from each row."""
    fields = {"observation": policy.observation_spec, "action": policy.action_spec}
    has_latent = cutting.innermost(policy).traits().has_latent
    if has_latent and "latent" in reader.info_keys(["latent"]):
        fields["info"] = policy.info_spec
    elif has_latent:
        _require_greedy_latents(policy)
    return fields
