"""Checks the arguments of a policy's or a critic's call, and lays them out flat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfpolicies._core import errors, tensors
from tfpolicies._core.layout import Layout, Shape, compatible
from tfpolicies._core.tensors import Leaf, Size
from tfpolicies._math import seeds
from tfpolicies._system import migrations
from tfpolicies.specs import MAX_DEPTH, BatchSize, Nest, Path, Seed, Space, Spec, TensorLike


class Call(NamedTuple):
    """Checked arguments: arrays or tensors in working dtypes, all with the batch shape.

    Attributes:
        leaves: Each given argument's leaves.
        batch_shape: The observations' batch shape.
        sequence: Whether the batch shape is `[B, T]`, and the state's only `[B]`.
    """

    leaves: dict[str, list[Leaf]]
    batch_shape: tuple[Any, ...]
    sequence: bool

    @property
    def flat(self) -> list[Leaf]:
        """All leaves, in order."""
        return [leaf for leaves in self.leaves.values() for leaf in leaves]

    def with_flat(self, flat: list[Leaf]) -> Call:
        """The same call on other leaves, whose batch sizes may differ."""
        rest = iter(flat)
        leaves = {name: [next(rest) for _ in old] for name, old in self.leaves.items()}
        return Call(leaves, tuple(flat[0].shape[: len(self.batch_shape)]), self.sequence)

    def batch_rank(self, name: str) -> int:
        """How many batch axes the argument has."""
        return 1 if self.sequence and name == "state" else len(self.batch_shape)

    def signature(self) -> list[tf.TensorSpec]:
        """Specs for `flat` that leave the batch sizes open."""
        return [
            tf.TensorSpec([None] * rank + list(leaf.shape[rank:]), leaf.dtype)
            for name, leaves in self.leaves.items()
            for leaf in leaves
            for rank in [self.batch_rank(name)]
        ]


class Arguments:
    """Checks the arguments of a call against a model's specs.

    Attributes:
        spaces: The layouts of `observation`, `action`, `state` and `info`.
        working: Each argument's layout, in working dtypes.
        bounded: The path of each observation leaf that holds bounds, and the spec of their action.
    """

    def __init__(
        self,
        observation: Space,
        action: Space,
        state: Space,
        info: Space,
        bounds_paths: Mapping[Path, Path] | None = None,
    ) -> None:
        nests = {"observation": observation, "action": action, "state": state, "info": info}
        self.spaces = {name: Layout(nest, name) for name, nest in nests.items()}
        if not self.spaces["observation"].specs:
            raise ValueError("observation: expected a space with at least one array, got none.")
        for name in ("observation", "action"):
            if any(len(path) > MAX_DEPTH for path in self.spaces[name].paths):
                message = f"{name}: expected a space nested at most {MAX_DEPTH} levels deep."
                migrations.refuse_if_new(ValueError(message))
        actions = dict(zip(self.spaces["action"].paths, self.spaces["action"].specs, strict=True))
        self.bounded = {path: actions[leaf] for path, leaf in (bounds_paths or {}).items()}
        self.working = {name: tensors.working_layout(each) for name, each in self.spaces.items()}
        for name in ("first", "valid", "deterministic"):
            self.working[name] = Layout(Spec((), bool), name)
        self.working["temperature"] = Layout(Spec(), "temperature")
        per_leaf = self.spaces["action"].map(lambda _: Spec())
        self.working["temperatures"] = Layout(per_leaf, "temperature")
        self.working["seed"] = Layout(Spec((2,), np.int64), "seed")

    def read(self, observations: Nest, sequence: bool = False, **given: Nest) -> Call:
        """Checks a call's arguments; those that are `None` are left out.

        Args:
            observations: They set the batch shape.
            sequence: Whether the batch shape is `[B, T]` and the state's is `[B]`.
            **given: Any other argument in `working`.
        """
        observed, batch_shape = tensors.read(self.working["observation"], observations)
        if sequence and (len(batch_shape) != 2 or batch_shape[1] == 0):
            raise ValueError(f"observation: expected batch shape (B, T), T > 0, got {batch_shape}.")
        call = Call({"observation": observed}, batch_shape, sequence)
        for name, value in given.items():
            if value is None or (name == "temperature" and type(value) is float and value == 1):
                continue
            if name == "seed":
                call.leaves[name] = [_row_seeds(value, call)]
            elif name in self.spaces:
                wanted = batch_shape[: call.batch_rank(name)]
                if leaves := self._read_batched(name, value, wanted):
                    call.leaves[name] = leaves
            else:
                name = "temperatures" if name == "temperature" and self._per_leaf(value) else name
                call.leaves[name] = self._read_option(name, value, call)
        return call

    def read_act(
        self,
        observations: Nest,
        state: Nest,
        first: TensorLike | None,
        seed: Seed,
        temperature: Nest,
        deterministic: TensorLike,
    ) -> tuple[Call, bool]:
        """Checks the arguments of `Policy.act`; returns the call, and whether all is greedy."""
        constant = isinstance(deterministic, (bool, np.bool_))
        greedy = constant and bool(deterministic)
        call = self.read(
            observations, state=state, first=first, seed=None if greedy else seed,
            temperature=temperature, deterministic=None if constant else deterministic,
        )  # fmt: skip
        return call, greedy

    def _read_batched(self, name: str, value: Nest, wanted: Shape) -> list[Leaf]:
        leaves, found = tensors.read(self.working[name], value)
        if leaves and not compatible(found, wanted):
            raise ValueError(
                f"{name}: expected batch shape {wanted}, to match the observations, got {found}."
            )
        return leaves

    def _per_leaf(self, temperature: Nest) -> bool:
        nested = not isinstance(self.spaces["action"].nest, Spec)
        return nested and isinstance(temperature, (Mapping, tuple))

    def _read_option(self, name: str, value: Nest, call: Call) -> list[Leaf]:
        """One value for the whole batch, or one for each row."""
        layout, leaves = self.working[name], []
        for part, spec, label in zip(
            layout.flatten(value), layout.specs, layout.names, strict=True
        ):
            leaf = tensors.read_leaf(part, spec, label)
            if len(leaf.shape) and not compatible(tuple(leaf.shape), call.batch_shape):
                raise ValueError(
                    f"{label}: expected a scalar or shape {call.batch_shape}, got {leaf.shape}."
                )
            if spec.is_continuous:
                _require_positive(leaf, label)
            if not len(leaf.shape) and call.batch_shape:
                in_numpy = isinstance(leaf, np.ndarray) and None not in call.batch_shape
                leaf = (np if in_numpy else tf).broadcast_to(leaf, batch_sizes(call))
            leaves.append(leaf)
        return leaves


def as_batch_shape(batch_size: BatchSize) -> list[Size]:
    """A batch size as a shape: `[]` for `None`, `[n]` for a number, or the sizes given."""
    if isinstance(batch_size, (Sequence, tf.TensorShape)):
        return list(batch_size)
    return [] if batch_size is None else [batch_size]


def batch_sizes(call: Call) -> list[Size]:
    """The batch shape, with tensors for the sizes that are not yet known."""
    return tensors.shape(call.leaves["observation"][0])[: len(call.batch_shape)]


def _row_seeds(seed: Seed, call: Call) -> Leaf:
    if tf.executing_eagerly():
        return seeds.row_seeds(seed, call.batch_shape)
    return seeds.row_seed_tensor(seed, tf.cast(batch_sizes(call), tf.int32), call.batch_shape)


def _require_positive(temperature: Leaf, name: str) -> None:
    message = f"{name}: expected positive, finite numbers; for 0, pass deterministic=True."
    positive = (temperature > 0) & (temperature < np.inf)
    if tf.is_tensor(positive):
        errors.require(positive, message)
    elif not positive.all():
        raise ValueError(message)
