"""Converts graphs to LiteRT, with built-in operations only, and runs the result."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfpolicies._system import compat
from tfpolicies._system.compat import Concrete
from tfpolicies.runtimes.interface import Arrays, Runtime
from tfpolicies.runtimes.litert import converter_logs
from tfpolicies.runtimes.step import without_name_warnings

Interpreter: TypeAlias = Any  # LiteRT's class, which is imported only when it is needed.


class ConversionError(ValueError):
    """The policy uses an operation that LiteRT does not have built in."""


def convert(functions: Sequence[Concrete]) -> bytes:
    """The flatbuffer, with a signature named after each function.

    Raises:
        ConversionError: An operation is not built in.
        compat.LiteRtMissing: The converter or the interpreter is not installed.
    """
    converter_type = compat.litert_converter()
    compat.litert_interpreter()  # Without it, converting would be in vain.
    holder = tf.Module()  # Of the variables that could not be swapped for constants.
    holder.used = [variable for function in functions for variable in function.variables]
    with _as_conversion_error(), converter_logs.filtered(), without_name_warnings():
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


def runtime(interpreter: Interpreter) -> Runtime:
    """Calls a signature with those of the arrays that it takes, each cast to its dtype."""
    runners = {x: interpreter.get_signature_runner(x) for x in interpreter.get_signature_list()}

    def run(signature: str, arrays: Arrays) -> Arrays:
        inputs = runners[signature].get_input_details()
        return runners[signature](**{x: arrays[x].astype(inputs[x]["dtype"]) for x in inputs})

    return run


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
