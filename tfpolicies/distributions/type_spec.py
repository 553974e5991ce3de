"""How a distribution goes into and out of a `tf.function`: as its tensors, and a template."""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._system import compat
from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.specs import Spec

if TYPE_CHECKING:
    from tfpolicies.distributions.distribution import Distribution

_MADE_FROM_PARAMETERS = (tfp.distributions.Distribution, tfp.bijectors.Bijector)
_FUNCTIONS = (functools.partial, types.MethodType, types.FunctionType)
_LIVE = (tf.Variable, tfp.util.DeferredTensor)
# Attributes in which TensorFlow and TFP note where and how an object has been used.
_BOOKKEEPING = ("_self_", "_name", "_constructor_name_scope", "_parameters_sanitized")
_PLAIN = (type(None), bool, int, float, str, bytes, np.generic, np.dtype, tf.DType, Spec)


class Template:
    """All of a distribution but the tensors that its `map_parameters` visits.

    Two are equal, and so share a trace, if the rest of their `parameters` are: numbers and
    arrays by value, functions by their code and closure, and other objects by identity.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution

    @functools.cached_property
    def _key(self) -> Hashable:
        visited = list_tensors(self.distribution)
        return _key(self.distribution, {id(each): "tensor" for each in visited})

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Template) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{type(self.distribution).__name__} over {self.distribution.spec}"


class DistributionSpec(compat.TypeSpec):
    """The `tf.TypeSpec` of any of our distributions.

    It is not registered, so none can get into a SavedModel's signature, which would then load
    only beside this package.
    """

    def __init__(self, template: Template, parts: Sequence[tf.TypeSpec]) -> None:
        self._template, self._parts = template, tuple(parts)

    @classmethod
    def of(cls, distribution: Distribution) -> DistributionSpec:
        """The spec of this distribution, with its tensors' present shapes."""
        return cls(Template(distribution), [*map(tf.type_spec_from_value, _tensors(distribution))])

    @property
    def value_type(self) -> type:
        return type(self._template.distribution)

    def arguments(self) -> tuple[Template, tuple[tf.TypeSpec, ...]]:
        return self._template, self._parts

    def part_specs(self) -> tuple[tf.TypeSpec, ...]:
        return self._parts

    def take_apart(self, value: Distribution) -> tuple[tf.Tensor, ...]:
        return _tensors(value)

    def build(self, parts: Sequence[tf.Tensor]) -> Distribution:
        rest = iter(parts)
        return self._template.distribution.map_parameters(lambda *_: next(rest))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistributionSpec) and self.arguments() == other.arguments()

    def __hash__(self) -> int:
        return hash(self.arguments())


def list_tensors(distribution: Distribution) -> list[tf.Tensor]:
    """The tensors, listed once: after its graph has closed, a distribution cannot be copied.

    Raises:
        TypeError: Its constructor cannot make it again from them.
    """

    def list_and_check() -> list[tf.Tensor]:
        problem = (
            f"{type(distribution).__name__} cannot be rebuilt from its `parameters`, as tracing, "
            "indexing and scoring need. Its constructor must take them back unchanged, and list "
            "every argument in them: compute your own arguments in a function or in the head."
        )
        try:
            found, rebuilt = _list(distribution)
            again, _ = _list(rebuilt)
        except (AttributeError, NotImplementedError, TypeError) as error:
            raise TypeError(f"{problem} The cause: {error}") from error
        same_tensors = list(map(id, found)) == list(map(id, again))
        if not same_tensors or _settings(distribution) != _settings(rebuilt):
            raise TypeError(problem)
        return found

    return distribution._visited.get("tensors", list_and_check)


def _settings(distribution: Distribution) -> dict[str, Hashable]:
    """Its plain attributes. A copy loses those that a subclass keeps out of `parameters`."""
    return {
        name: id(value) if tf.is_tensor(value) else _key(value, {})
        for name, value in vars(distribution).items()
        if not name.startswith(_BOOKKEEPING)
        and (isinstance(value, (*_PLAIN, np.ndarray)) or tf.is_tensor(value))
    }


def _list(distribution: Distribution) -> tuple[list[tf.Tensor], Distribution]:
    """The tensors, and a copy made from them."""
    found = []

    def collect(_: int | None, leaf: tf.Tensor) -> tf.Tensor:
        found.append(leaf)
        return leaf

    return found, distribution.map_parameters(collect)


def _tensors(distribution: Distribution) -> tuple[tf.Tensor, ...]:
    """Variables stay variables, so that a `tf.Module` that holds the distribution lists them."""
    visited = list_tensors(distribution)
    return tuple(
        each if isinstance(each, _LIVE) else tf.convert_to_tensor(each) for each in visited
    )


def _key(value: object, known: Mapping[int, Hashable]) -> Hashable:
    """What must be equal for two values to give the same graph. `known` has keys by `id`."""
    if isinstance(value, _PLAIN):
        return cast(Hashable, (type(value), value))
    if id(value) in known:
        return known[id(value)]
    if isinstance(value, np.ndarray) or (isinstance(value, tf.Tensor) and hasattr(value, "numpy")):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    parts = _parts(value)
    if parts is None:
        return id(value)  # The template keeps it alive.
    if isinstance(value, _FUNCTIONS):  # What it holds is never replaced, visited or not.
        known = {at: key for at, key in known.items() if key == "cycle"}
    known = {**known, id(value): "cycle"}
    return type(value), *(_key(each, known) for each in parts)


def _parts(value: object) -> Sequence[object] | None:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Snapshot):
        return [(part.run, part.kind) for part in value.parts]
    if isinstance(value, _MADE_FROM_PARAMETERS):
        return list((value.parameters or {}).items()) or None
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells
    return None
