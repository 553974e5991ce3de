"""Lowers a policy's step to LiteRT, with built-in operations only."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfpolicies._core import errors, graphs, models, substitution
from tfpolicies._core.arguments import Call
from tfpolicies._core.rows import unpack
from tfpolicies._math import special
from tfpolicies._system import compat
from tfpolicies.networks.normalizer import is_bookkeeping
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes import converter_logs
from tfpolicies.specs import Array, TensorLike
from tfpolicies.step import Step

# A function of tensors that returns named tensors, and the specs of its inputs.
Signature: TypeAlias = tuple[Callable[..., dict[str, tf.Tensor]], Sequence[tf.TensorSpec]]
Interpreter: TypeAlias = Any  # LiteRT's class, which is imported only when it is needed.


class ConversionError(ValueError):
    """The policy uses an operation that LiteRT does not have built in."""


def step_weights(policy: Policy) -> list[keras.Variable]:
    """The weights that a step can read."""
    return [weight for weight in policy.weights if not is_bookkeeping(weight)]


def step_with_weights(
    policy: Policy,
    weights: Sequence[TensorLike],
    call: Call,
    greedy: bool,
    noise: tf.Tensor | None = None,
) -> Step:
    """The policy's step in working dtypes, with `weights` in place of its `step_weights`.

    Unless it is greedy or has `noise`, it takes its noise from the call's seeds.
    """
    with substitution.with_weights(step_weights(policy), weights):
        given = unpack(models.arguments(policy), call)
        if noise is None and not greedy:
            noise = given.noise(policy.noise_size)
        return given.unflatten(given.step(policy.pure_step, noise))


def convert(signatures: Mapping[str, Signature]) -> bytes:
    """The flatbuffer for named functions.

    Raises:
        ConversionError: An operation is not built in.
        compat.LiteRtMissing: The converter or the interpreter is not installed.
    """
    converter_type = compat.litert_converter()
    compat.litert_interpreter()  # Without it, converting would be in vain.
    functions = [trace(name, *signature) for name, signature in signatures.items()]
    holder = tf.Module()  # Of the variables that could not be swapped for constants.
    holder.used = [variable for function in functions for variable in function.variables]
    with _as_conversion_error(), converter_logs.filtered():
        converter = converter_type.from_concrete_functions(functions, holder)
        converter.canonicalizing_inf_as_min_max_float = False  # -inf marks what is illegal.
        converter.exclude_conversion_metadata = True  # Nothing reads it, and it is slow to add.
        return converter.convert()


def interpreter_for(model: bytes, keep_tensors: bool = False) -> Interpreter:
    """One that is ready to run. With `keep_tensors`, all its tensors can be read after a call."""
    interpreter_type = compat.litert_interpreter()
    with _as_conversion_error(), converter_logs.filtered(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*experimental_preserve_all_tensors")
        # More threads only add waiting at the small batch sizes that LiteRT is for.
        interpreter = interpreter_type(
            model_content=model, num_threads=1, experimental_preserve_all_tensors=keep_tensors
        )
        interpreter.allocate_tensors()
    return interpreter


def runner(
    interpreter: Interpreter, signature: str
) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """Calls a signature with those of the arrays that it takes, each cast to its dtype."""
    run = interpreter.get_signature_runner(signature)
    dtypes = {name: details["dtype"] for name, details in run.get_input_details().items()}
    return lambda arrays: run(**{name: arrays[name].astype(dtypes[name]) for name in dtypes})


@contextlib.contextmanager
def _as_conversion_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The converter's own class of errors is private.
        lines = [line for line in str(error).splitlines() if "error:" in line] or [str(error)]
        reason = lines[0].rpartition("error:")[2].strip()
        raise ConversionError(
            f"The policy does not convert to LiteRT: {reason}{_dtype_hint()}"
        ) from error


def _dtype_hint() -> str:
    name = keras.config.dtype_policy().name
    if name == keras.config.floatx() == "float32":
        return ""
    return (
        f". LiteRT needs float32, and Keras's process-wide dtype policy is {name!r}: call "
        "keras.config.set_dtype_policy('float32') before you make the policy, or give its layers "
        "dtype='float32'."
    )


def trace(
    name: str, function: Callable[..., Any], inputs: Sequence[tf.TensorSpec]
) -> graphs.Concrete:
    """A graph for a converter: without assertions, and with special functions spelled out."""

    def signature(*tensors: tf.Tensor) -> Any:
        with errors.without_assertions(), special.tracing_for_litert():
            return function(*tensors)

    signature.__name__ = name  # The converter names each signature after its function.
    return graphs.trace(signature, inputs)


def spec_of(array: Array, name: str | None = None) -> tf.TensorSpec:
    """The spec of exactly this shape and dtype."""
    return tf.TensorSpec(array.shape, array.dtype, name)
