"""Lowers a policy's step to LiteRT, with built-in operations only."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.lite.python.convert_phase import ConverterError

from tfpolicies import native_logs, numerics
from tfpolicies.arguments import Call
from tfpolicies.networks.normalizer import is_bookkeeping
from tfpolicies.networks.rows import unpack
from tfpolicies.policies.policy import Policy
from tfpolicies.step import Step


class ConversionError(ValueError):
    """The policy uses an operation that LiteRT does not have built in."""


def float_weights(policy: Policy) -> list[keras.Variable]:
    """The weights that a step can read."""
    return [weight for weight in policy.weights if not is_bookkeeping(weight)]


def pure_step(
    policy: Policy, weights: Sequence[Any], call: Call, greedy: bool, noise: tf.Tensor | None = None
) -> Step:
    """The step in working dtypes, with `weights` standing in for `float_weights(policy)`."""
    with keras.StatelessScope(state_mapping=list(zip(float_weights(policy), weights, strict=True))):
        given = unpack(policy._reader, call)
        if noise is None and not greedy:
            noise = policy._noise(given)
        return given.restore(policy._checked_step(given, noise))


def convert(
    signatures: Mapping[str, tuple[Callable[..., dict[str, Any]], Sequence[tf.TensorSpec]]],
) -> tuple[bytes, Interpreter]:
    """The flatbuffer for named functions of named tensors, and an interpreter that runs it."""
    with numerics.tracing_for_litert():
        functions = list(_traced(signatures))
    converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, tf.Module())
    converter.canonicalizing_inf_as_min_max_float = False  # -inf marks what is illegal.
    try:
        with native_logs.held():  # A dozen lines if it succeeds, and pages if it fails.
            model = converter.convert()
            # More threads only add waiting at the small batch sizes that LiteRT is for.
            interpreter = Interpreter(model_content=model, num_threads=1)
            interpreter.allocate_tensors()
    except (ConverterError, RuntimeError) as error:
        lines = [line for line in str(error).splitlines() if "error:" in line] or [str(error)]
        reason = lines[0].rpartition("error:")[2].strip()
        raise ConversionError(f"The policy does not convert to LiteRT: {reason}") from error
    return model, interpreter


def _traced(signatures: Mapping[str, Any]) -> Iterator[Any]:
    for name, (function, inputs) in signatures.items():
        function.__name__ = name  # The converter names each signature after its function.
        yield tf.function(function, autograph=False).get_concrete_function(*inputs)


def spec_of(array: np.ndarray, name: str) -> tf.TensorSpec:
    """The spec of exactly this shape and dtype."""
    return tf.TensorSpec(array.shape, array.dtype, name)


def require_batch_size(batch_size: Any) -> None:
    """Refuses anything but a positive whole number."""
    if not isinstance(batch_size, (int, np.integer)) or batch_size < 1:
        raise ValueError(f"batch_size: expected a whole number, at least 1, got {batch_size!r}.")
