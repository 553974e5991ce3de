"""A policy's methods on top of an export's signatures, wherever those run."""

from __future__ import annotations

import abc
import math
import pathlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfpolicies._core import layout
from tfpolicies._core.calls import as_batch_shape
from tfpolicies._math import seeds
from tfpolicies._system.files import PathLike
from tfpolicies.runtimes.interface import (
    GREEDY,
    LOG_PROB,
    PROBABILITIES,
    RESCORE,
    SAMPLE,
    TEMPERED,
    VALID,
    Arrays,
    Interface,
    Part,
    Runtime,
    Signature,
    chances_of,
)
from tfpolicies.runtimes.saved_model import session, versions
from tfpolicies.specs import Array, BatchSize, Nest, Seed, Spec, TensorLike
from tfpolicies.step import Step

_Self = TypeVar("_Self", bound="Client")
_FIRST = Spec((), bool, kind="binary")


class Client(abc.ABC):
    """Takes nests with any batch axes, and gives NumPy arrays in the spaces' own dtypes.

    A result with no axes is a NumPy scalar, which an environment can use as a key.

    Attributes:
        observation_spec: The observation space, as a nest of `Spec`s.
        action_spec: The action space, likewise.
        state_spec: What `Step.state` holds; `()` without memory.
        info_spec: What `Step.info` holds after sampling.
    """

    _closed = False

    def __init__(self, interface: Interface, signatures: dict[str, Signature]) -> None:
        self._interface, self._signatures = interface, signatures
        self.observation_spec = interface.observation.nest
        self.action_spec = interface.action.nest
        self.state_spec = interface.state.nest
        self.info_spec = interface.info.nest

    def act(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        seed: Seed = None,
        temperature: TensorLike = 1.0,
        deterministic: bool = False,
    ) -> Step:
        """One step, with the actions that the live policy gives for the same seed.

        `temperature` is one number, or one for each row. A deterministic step takes none, has an
        empty `info`, and its log-prob is that of `log_probs`, from a second call.
        """
        inputs, batch = self._inputs(observations, state, first)
        outputs = self._step(inputs, batch, seed, temperature, deterministic, scored=True)
        return self._as_step(outputs, batch, deterministic)

    def actions(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        seed: Seed = None,
        temperature: TensorLike = 1.0,
        deterministic: bool = False,
    ) -> Nest:
        """The action of `act`."""
        inputs, batch = self._inputs(observations, state, first)
        outputs = self._step(inputs, batch, seed, temperature, deterministic, scored=False)
        return _nest(self._interface.action, outputs, batch)

    def actions_and_log_probs(
        self, observations: Nest, state: Nest = None, **options: Any
    ) -> tuple[Nest, Array]:
        """The action and log-prob of `act`."""
        step = self.act(observations, state, **options)
        return step.action, step.log_prob

    def log_probs(
        self,
        observations: Nest,
        actions: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        info: Nest = None,
    ) -> Array:
        """Scores actions as the live policy does: exactly, with the `info` of their step."""
        inputs, batch = self._inputs(observations, state, first)
        inputs.update(_tensors(self._interface.action, actions, batch))
        signature = RESCORE if info else LOG_PROB
        if signature not in self._signatures:
            raise ValueError("info: this export has no signature 'rescore' to take it.")
        inputs.update(_tensors(self._interface.info, info, batch) if info else {})
        return self._call([signature], inputs, batch)["log_prob"].reshape(batch)[()]

    def probabilities(
        self, observations: Nest, state: Nest = None, *, first: TensorLike | None = None
    ) -> Nest:
        """Each choice's chance, `[..., *spec.shape, K]`, in a nest like the action.

        A leaf that is continuous, or that depends on another, has `None`.
        """
        if PROBABILITIES not in self._signatures:
            raise ValueError(
                "This export has no probabilities: it is too old, or no discrete action follows "
                "from the observation alone."
            )
        inputs, batch = self._inputs(observations, state, first)
        outputs, part = self._call([PROBABILITIES], inputs, batch), self._interface.action
        found = {name: outputs.get(chances_of(name)) for name in part.rows}
        return part.gather(found, lambda _, x: x if x is None else x.reshape(*batch, *x.shape[1:]))

    def act_and_entropy(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        seed: Seed = None,
        temperature: TensorLike = 1.0,
    ) -> tuple[Step, Array]:
        """The step of `act`, and the entropy of the distribution that it was drawn from."""
        if self._interface.has_entropy is False:
            raise ValueError("This export has no entropy, since its distribution has none.")
        inputs, batch = self._inputs(observations, state, first)
        outputs = self._draw(TEMPERED, inputs | self._temperatures(temperature, batch), batch, seed)
        return self._as_step(outputs, batch, False), outputs["entropy"].reshape(batch)[()]

    def initial_state(self, batch_size: BatchSize = None) -> Nest:
        """The state before the first step, for an int, a batch shape or, by default, no batch."""
        return self._interface.state.zeros(as_batch_shape(batch_size))

    @abc.abstractmethod
    def close(self) -> None:
        """Frees what the policy holds. Leaving a `with` block does the same."""
        self._closed = True

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abc.abstractmethod
    def _run(self, signatures: Sequence[str], inputs: Arrays) -> Arrays:
        """Calls signatures on one or more rows, through `in_turn`, all on one version."""

    def _inputs(
        self, observations: Nest, state: Nest, first: TensorLike | None
    ) -> tuple[Arrays, tuple[int, ...]]:
        interface = self._interface
        leaves, batch = interface.observation.arrays(observations)
        inputs = _as_rows(interface.observation, leaves)
        if state is None and first is None and not interface.has_state:
            return inputs, batch
        state = interface.state.zeros(batch) if state is None else state
        inputs.update(_tensors(interface.state, state, batch))
        flags = layout.as_array(False if first is None else first, _FIRST, "first")
        if flags.shape not in ((), batch):
            raise ValueError(f"first: expected the batch shape {batch}, got {flags.shape}.")
        if interface.has_state:
            inputs["first"] = np.full(batch, flags).reshape(-1)
            # Here, since a bad row would fail other clients' rows too, or pass in an old export.
            for name, label in interface.state.by_name(interface.state.names).items():
                if not np.isfinite(inputs[name][~inputs["first"]]).all():
                    raise ValueError(f"{label}: expected finite numbers, got NaN or infinity.")
        return inputs, batch

    def _step(
        self,
        inputs: Arrays,
        batch: tuple[int, ...],
        seed: Seed,
        temperature: TensorLike,
        deterministic: bool,
        scored: bool,
    ) -> Arrays:
        is_usual = type(temperature) is float and temperature == 1  # Far quicker than NumPy's test.
        is_usual = is_usual or bool(np.all(np.asarray(temperature) == 1))
        if type(deterministic) is not bool and np.ndim(deterministic):
            raise ValueError("deterministic: an export takes one flag for the whole batch.")
        if deterministic and not is_usual:
            raise ValueError(
                f"temperature: an export's greedy step takes none, got {temperature!r}."
            )
        if deterministic:
            return self._call([GREEDY, LOG_PROB] if scored else [GREEDY], inputs, batch)
        if is_usual:
            return self._draw(SAMPLE, inputs, batch, seed)
        return self._draw(TEMPERED, inputs | self._temperatures(temperature, batch), batch, seed)

    def _draw(self, signature: str, inputs: Arrays, batch: tuple[int, ...], seed: Seed) -> Arrays:
        row_seeds = seeds.row_seeds(seed, batch).reshape(-1, 2)
        return self._call([signature], {**inputs, "seed": row_seeds}, batch)

    def _temperatures(self, temperature: TensorLike, batch: tuple[int, ...]) -> Arrays:
        """Checked here, since a bad row would fail other clients' rows too."""
        if TEMPERED not in self._signatures:
            raise ValueError(
                "This export takes no temperature and gives no entropy: it is too old, or its "
                "policy refused one."
            )
        values = layout.as_array(temperature, Spec(), "temperature")
        if values.shape not in ((), batch) or not np.all((values > 0) & (values < np.inf)):
            raise ValueError(
                f"temperature: expected one positive, finite number, or one for each row of the "
                f"batch shape {batch}, got {temperature!r}."
            )
        return {"temperature": np.full(batch, values).reshape(-1)}

    def _as_step(self, outputs: Arrays, batch: tuple[int, ...], deterministic: bool) -> Step:
        interface = self._interface
        return Step(
            _nest(interface.action, outputs, batch),
            outputs["log_prob"].reshape(batch)[()],
            _nest(interface.state, outputs, batch),
            {} if deterministic else _nest(interface.info, outputs, batch),
        )

    def _call(self, signatures: Sequence[str], inputs: Arrays, batch: tuple[int, ...]) -> Arrays:
        if not math.prod(batch):  # A server that batches never answers a request with no rows.
            return {
                name: np.zeros((0, *row.shape), row.dtype)
                for signature in signatures
                for name, row in self._signatures[signature].outputs.items()
            }
        if self._closed:
            raise ValueError("The policy is closed.")
        outputs = self._run(signatures, inputs)
        if VALID in outputs and not outputs[VALID].all():
            self._interface.rules.require(inputs, self._interface.observation)  # It names the leaf.
            row = outputs[VALID].argmin()
            raise ValueError(f"observation: the export marks row {row} as not valid.")
        return outputs


class ExportedPolicy(Client):
    """What `load_export` returns.

    Attributes:
        directory: The version that was loaded.
    """

    def __init__(self, path: pathlib.Path) -> None:
        interface = versions.read_manifest(path)
        self._model, self.directory = session.SessionModel(path, may_use_gpu=True), str(path)
        super().__init__(interface, self._model.signatures)
        for name in interface.signatures:
            if name not in self._signatures:
                raise ValueError(f"The export {path} is corrupt: it has no signature {name!r}.")

    def close(self) -> None:
        """Frees the weights."""
        super().close()
        self._model.close()

    def _run(self, signatures: Sequence[str], inputs: Arrays) -> Arrays:
        try:
            return in_turn(self._model.run, self._interface, signatures, inputs)
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(session.reason(error)) from None


def load_export(directory: PathLike) -> ExportedPolicy:
    """Loads an export into the runtime that TF Serving uses, without Keras models or TFP.

    Args:
        directory: One version, or a base directory, whose newest version is taken.

    Returns:
        A policy with the specs and the methods of `RemotePolicy`, except `act_and_version`. It
        uses a GPU if there is one. It also runs in a forked child, unless a call was under way at
        the fork, or the parent is itself a fork that ran an export.

    Raises:
        FileNotFoundError: There is no export.
        ValueError: It is incomplete, corrupt or from a newer tfpolicies; the message says which.
    """
    return ExportedPolicy(versions.find(directory))


def in_turn(
    call: Runtime, interface: Interface, signatures: Sequence[str], inputs: Arrays
) -> Arrays:
    """The outputs of all the signatures. A later one scores the action of an earlier one."""
    outputs = call(signatures[0], inputs)
    for signature in signatures[1:]:
        taken = {name: outputs[name] for name in interface.action.rows}
        outputs = {**call(signature, {**inputs, **taken}), **outputs}
    return outputs


def _tensors(part: Part, value: Nest, batch: tuple[int, ...]) -> Arrays:
    leaves, own_batch = part.arrays(value)
    if leaves and own_batch != batch:
        raise ValueError(
            f"{part.name}: expected batch shape {batch}, like the observation, got {own_batch}."
        )
    return _as_rows(part, leaves)


def _as_rows(part: Part, leaves: list[Array]) -> Arrays:
    return {
        name: np.ascontiguousarray(leaf.reshape(-1, *row.shape), row.dtype)
        for (name, leaf), row in zip(part.by_name(leaves).items(), part.rows.values())
    }


def _nest(part: Part, outputs: Arrays, batch: tuple[int, ...]) -> Nest:
    def restore(spec: Spec, rows: Array | None) -> Array:
        if rows is None:
            return np.zeros(batch + spec.shape, spec.dtype)
        # A copy, because the runtime may hand back the very buffer that it was fed.
        return rows.reshape(batch + spec.shape).astype(spec.dtype)[()]

    return part.gather(outputs, restore)
