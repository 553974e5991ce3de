"""Treats a list of tensors, one for each variable, as one vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tfpolicies._system import checks
from tfpolicies.specs import TensorLike

Vector: TypeAlias = list[tf.Tensor]
Variable: TypeAlias = "keras.Variable | tf.Variable"
Scalar: TypeAlias = "float | tf.Tensor"
Closure: TypeAlias = Callable[[], tf.Tensor]


def unwrap(variables: Sequence[Variable]) -> list[tf.Variable]:
    """The `tf.Variable`s behind Keras 3 variables, which a tape cannot watch."""
    plain = [v if isinstance(v, tf.Variable) else getattr(v, "value", v) for v in variables]
    if not plain:
        raise ValueError("variables is empty; build the model first.")
    for index, variable in enumerate(plain):
        if not isinstance(variable, tf.Variable) or not variable.dtype.is_floating:
            raise TypeError(f"variables[{index}]: expected a float variable, got {variable!r}.")
    if len({id(variable) for variable in plain}) != len(plain):
        raise ValueError("variables lists the same variable twice.")
    return plain


def like(parts: Sequence[TensorLike], variables: Sequence[tf.Variable], name: str) -> Vector:
    """`parts` as tensors of the variables' shapes and dtypes."""
    if len(parts) != len(variables):
        raise ValueError(f"{name}: expected {len(variables)} tensors, got {len(parts)}.")
    vector = [tf.convert_to_tensor(part, v.dtype) for part, v in zip(parts, variables)]
    for index, (part, variable) in enumerate(zip(vector, variables)):
        if not variable.shape.is_compatible_with(part.shape):
            raise ValueError(f"{name}[{index}]: expected shape {variable.shape}, got {part.shape}.")
    return vector


def scalar(closure: Closure, name: str) -> tf.Tensor:
    """`closure()`. A tape would silently sum a result that has more than one number."""
    value = tf.convert_to_tensor(closure())
    if value.shape.rank not in (0, None):
        raise ValueError(f"{name}() must return a scalar, got shape {value.shape}.")
    return tf.ensure_shape(value, ())


def gradient(closure: Closure, variables: Sequence[tf.Variable]) -> Vector:
    """The closure's dense gradient, with zeros for variables that it does not use."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(variables)
        value = closure()
    parts = tape.gradient(value, variables)
    return [
        tf.zeros(v.shape, v.dtype) if part is None else tf.convert_to_tensor(part)
        for part, v in zip(parts, variables)
    ]


def dot(first: Vector, second: Vector) -> tf.Tensor:
    """The inner product, as a float64 scalar, so that the parts may differ in dtype."""
    return tf.add_n([tf.cast(tf.reduce_sum(a * b), tf.float64) for a, b in zip(first, second)])


def add_scaled(base: Vector, factor: Scalar, direction: Vector) -> Vector:
    """`base + factor * direction`."""
    return [b + tf.cast(as_float64(factor), d.dtype) * d for b, d in zip(base, direction)]


def as_float64(number: Scalar) -> tf.Tensor:
    # tf.cast alone would round a Python float to float32 first.
    return tf.cast(tf.convert_to_tensor(number, dtype_hint=tf.float64), tf.float64)


def check(name: str, value: Scalar, holds: Callable[[float], bool], expected: str) -> None:
    """Checks an option that is a plain number. A tensor's value is not known while tracing."""
    if not tf.is_tensor(value) and not holds(value):
        raise ValueError(f"{name} must be {expected}, got {value}.")


def check_steps(name: str, value: int | tf.Tensor) -> None:
    """Checks a count of iterations, which may be written as a float such as `1e3`."""
    if not tf.is_tensor(value):
        checks.integer(value, name)
