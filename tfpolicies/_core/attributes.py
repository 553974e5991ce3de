"""Keeps a layer's attributes in line with its traces and its config, which cannot follow them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfpolicies.specs import Spec

_PARTS = (keras.Layer, keras.Variable, tf.Module, tf.Variable, Spec)
_HOOKS = frozenset({"forward", "pure_step", "pure_distribution", "distribution"})


class FixedOnceMade:
    """After the constructor, refuses new values for its arguments, its parts and its pure methods.

    An argument is any attribute named like one. Keras's own, such as `trainable`, stay free.
    """

    _is_made = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        constructor = cls.__init__
        if constructor is not keras.Layer.__init__ and not hasattr(constructor, "fixes_attributes"):
            cls.__init__ = _fixing(constructor)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_made and not name.startswith("_"):
            if name in _fixed_names(type(self)) or isinstance(vars(self).get(name), _PARTS):
                raise AttributeError(
                    f"{name} is fixed. For another value, make a new {type(self).__name__}; the "
                    "policies, critics and torsos that you give it keep their weights."
                )
        super().__setattr__(name, value)


@contextlib.contextmanager
def assignable(layer: FixedOnceMade) -> Iterator[None]:
    """A context for a second stage of construction, such as a head's `set_up`."""
    layer._is_made = False
    try:
        yield
    finally:
        layer._is_made = True


def _fixing(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(self: FixedOnceMade, /, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if type(self).__init__ is construct:  # Else a subclass's constructor goes on.
            self._is_made = True

    # Keras reads the arguments without following `__wrapped__`.
    vars(construct).update(__signature__=inspect.signature(constructor), fixes_attributes=True)
    return construct


def _fixed_names(kind: type) -> frozenset[str]:
    def arguments(base: Any) -> set[str]:
        return set(inspect.signature(base.__init__).parameters)

    names = set().union(*map(arguments, kind.__mro__)) - arguments(keras.Layer)
    # A property decides for itself: it may assign a variable, which every trace reads anew.
    return _HOOKS | {name for name in names if not isinstance(getattr(kind, name, None), property)}
