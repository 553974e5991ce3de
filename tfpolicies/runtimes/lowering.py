"""Lowers a policy's step to LiteRT, with built-in operations only."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfpolicies._core import graphs
from tfpolicies._core.arguments import Arguments, Call
from tfpolicies._core.rows import unpack
from tfpolicies._math import special
from tfpolicies._system import compat, native_logs
from tfpolicies.networks.normalizer import is_bookkeeping
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Array, TensorLike
from tfpolicies.step import Step

# A function of tensors that returns named tensors, and the specs of its inputs.
Signature: TypeAlias = tuple[Callable[..., dict[str, tf.Tensor]], Sequence[tf.TensorSpec]]
Interpreter: TypeAlias = Any  # LiteRT's class, which is imported only when it is needed.


class ConversionError(ValueError):
    """The policy uses an operation that LiteRT does not have built in."""


def arguments_of(policy: Policy) -> Arguments:
    """What checks a call against the policy's specs."""
    specs = policy.observation_spec, policy.action_spec, policy.state_spec, policy.info_spec
    return Arguments(*specs)


def float_weights(policy: Policy) -> list[keras.Variable]:
    """The weights that a step can read."""
    return [weight for weight in policy.weights if not is_bookkeeping(weight)]


def step_with_weights(
    policy: Policy,
    weights: Sequence[TensorLike],
    call: Call,
    greedy: bool,
    noise: tf.Tensor | None = None,
) -> Step:
    """The policy's step in working dtypes, with `weights` in place of its `float_weights`.

    Unless it is greedy or has `noise`, it takes its noise from the call's seeds.
    """
    with keras.StatelessScope(state_mapping=list(zip(float_weights(policy), weights, strict=True))):
        given = unpack(arguments_of(policy), call)
        if noise is None and not greedy:
            noise = given.noise(policy.noise_size)
        return given.unflatten(given.step(policy.pure_step, noise))


def convert(signatures: Mapping[str, Signature]) -> tuple[bytes, Interpreter]:
    """The flatbuffer for named functions, and an interpreter that runs it.

    Raises:
        ConversionError: An operation is not built in.
        compat.LiteRtMissing: The converter or the interpreter is not installed.
    """
    converter_type, interpreter_type = compat.litert_converter(), compat.litert_interpreter()
    with special.tracing_for_litert():
        functions = list(_traced(signatures))
    try:
        converter = converter_type.from_concrete_functions(functions, tf.Module())
        converter.canonicalizing_inf_as_min_max_float = False  # -inf marks what is illegal.
        with native_logs.held():  # A dozen lines if it succeeds, and pages if it fails.
            model = converter.convert()
            # More threads only add waiting at the small batch sizes that LiteRT is for.
            interpreter = interpreter_type(model_content=model, num_threads=1)
            interpreter.allocate_tensors()
    except Exception as error:  # The converter's own class of errors is private.
        lines = [line for line in str(error).splitlines() if "error:" in line] or [str(error)]
        reason = lines[0].rpartition("error:")[2].strip()
        raise ConversionError(f"The policy does not convert to LiteRT: {reason}") from error
    return model, interpreter


def _traced(signatures: Mapping[str, Signature]) -> Iterator[graphs.Concrete]:
    for name, (function, inputs) in signatures.items():
        function.__name__ = name  # The converter names each signature after its function.
        yield graphs.trace(function, inputs)


def spec_of(array: Array, name: str | None = None) -> tf.TensorSpec:
    """The spec of exactly this shape and dtype."""
    return tf.TensorSpec(array.shape, array.dtype, name)
