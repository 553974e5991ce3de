"""How a distribution goes into and out of a `tf.function`: as its tensors, and a template."""

from __future__ import annotations

import functools
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._system import compat
from tfpolicies.specs import Spec

# One of ours: it is `Traceable`, and has `map_parameters`.
Distribution: TypeAlias = tfp.distributions.Distribution

_MADE_FROM_PARAMETERS = (tfp.distributions.Distribution, tfp.bijectors.Bijector)
_LIVE = (tf.Variable, tfp.util.DeferredTensor)
# Attributes in which TensorFlow and TFP note where and how an object has been used.
_BOOKKEEPING = ("_self_", "_name", "_constructor_name_scope", "_parameters_sanitized")
_PLAIN = (type(None), bool, int, float, str, bytes, np.generic, np.dtype, tf.DType, Spec)


class Traceable(compat.Composite):
    """Lets a `tf.function` take and return a distribution."""

    _tensors: tuple[tf.Tensor, ...] | None = None

    def _make_type_spec(self) -> DistributionSpec:
        return DistributionSpec(Template(self), [*map(tf.type_spec_from_value, _components(self))])


class Template:
    """All of a distribution but the tensors that its `map_parameters` visits.

    Two are equal, and so share a trace, if the rest of their `parameters` are: numbers and
    arrays by value, TFP's own objects by their parameters, and the rest by identity.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution

    @functools.cached_property
    def _key(self) -> object:
        return _key(self.distribution, set(map(id, list_tensors(self.distribution))))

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

    @property
    def value_type(self) -> type:
        return type(self._template.distribution)

    def arguments(self) -> tuple[Template, tuple[tf.TypeSpec, ...]]:
        return self._template, self._parts

    def part_specs(self) -> tuple[tf.TypeSpec, ...]:
        return self._parts

    def take_apart(self, value: Distribution) -> tuple[tf.Tensor, ...]:
        return _components(value)

    def build(self, parts: Sequence[tf.Tensor]) -> Distribution:
        rest = iter(parts)
        return self._template.distribution.map_parameters(lambda *_: next(rest))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistributionSpec) and self.arguments() == other.arguments()

    def __hash__(self) -> int:
        return hash(self.arguments())


def list_tensors(distribution: Distribution) -> tuple[tf.Tensor, ...]:
    """The tensors, listed once: after its graph has closed, a distribution cannot be copied.

    Raises:
        TypeError: Its constructor cannot make it again from them.
    """
    if distribution._tensors is None:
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
        object.__setattr__(distribution, "_tensors", tuple(found))  # tf.Module would wrap it.
    return distribution._tensors


def _settings(distribution: Distribution) -> dict[str, object]:
    """Its plain attributes. A copy loses those that a subclass keeps out of `parameters`."""
    return {
        name: id(value) if tf.is_tensor(value) else _key(value)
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


def _components(distribution: Distribution) -> tuple[tf.Tensor, ...]:
    """Variables stay variables, so that a `tf.Module` that holds the distribution lists them."""
    found = list_tensors(distribution)
    return tuple(each if isinstance(each, _LIVE) else tf.convert_to_tensor(each) for each in found)


def _key(value: Any, replaced: Collection[int] = ()) -> object:
    """What must be equal for two values to give the same graph, but for the `replaced` ids."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if id(value) in replaced:
        return "tensor"
    if isinstance(value, np.ndarray) or (isinstance(value, tf.Tensor) and hasattr(value, "numpy")):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    if isinstance(value, (list, tuple)):
        return tuple(_key(each, replaced) for each in value)
    if isinstance(value, Mapping):  # What `locals()` gave may hold itself.
        return _key([item for item in value.items() if item[1] is not value], replaced)
    if hasattr(value, "map_parameters"):
        return type(value), _key(value.parameters, replaced)
    is_tfps = type(value).__module__.startswith("tensorflow_probability.")
    if is_tfps and isinstance(value, _MADE_FROM_PARAMETERS) and value.parameters:
        return type(value), _key(value.parameters)
    # A bound method is a new object each time. The template keeps what has these ids alive.
    parts = (value.__func__, value.__self__) if isinstance(value, types.MethodType) else (value,)
    return tuple(map(id, parts))
