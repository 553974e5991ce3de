"""Exports a policy as one ONNX file, through tf2onnx."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies._core import tensors
from tfpolicies._system import extras, files
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes import checking, lowering, onnx_gaps
from tfpolicies.runtimes.frozen import FrozenStep
from tfpolicies.runtimes.interface import GREEDY, Arrays
from tfpolicies.runtimes.marking import Tensors

NEXT = "next_"  # An ONNX graph has one tensor of each name, so the state that it returns has this.
_OPSET = 17
_BATCH = "batch"


def export_onnx(policy: Policy, path: files.PathLike, *, sample: bool = False) -> None:
    """Writes the policy for any batch size, after comparing it in onnxruntime with the live one.

    The tensors have the names of `serving_default`, except that the state comes out as
    `next_state/...`. Floats are float32; integers other than uint8 and int32 are int64. ONNX
    cannot refuse a bad row: its float actions are NaN, and its signed integers are their dtype's
    lowest value. Boolean and uint8 actions have no such value, so with those the graph also
    returns `log_prob`, which is NaN there.

    Args:
        policy: The policy.
        path: The file.
        sample: Whether to draw actions, and not take the greedy ones. The graph then also takes
            `noise`, standard normal `[B, policy.noise_size]`, and returns `log_prob` and the info.

    Raises:
        ValueError: The policy uses an operation that does not convert, or a weight is NaN.
        ImportError: The `onnx` extra is not installed.
    """
    step = FrozenStep(policy)
    require_extra()
    if sample and not policy.noise_size:
        raise ValueError(f"sample: this {type(policy).__name__} draws nothing, so takes no noise.")
    example = step.example(GREEDY, checking.BATCH_SIZE)
    if sample:
        shape = checking.BATCH_SIZE, policy.noise_size
        example["noise"] = np.random.default_rng(0).standard_normal(shape, np.float32)

    shows_bad_rows = all(row.dtype.kind in "fi" for row in step.interface.action.rows.values())

    def run(named: Tensors) -> Tensors:
        outputs = step(named)
        is_bad = tf.math.is_nan(log_prob := outputs.pop("log_prob"))
        if sample:
            is_bad |= ~tf.reduce_all(tf.math.is_finite(named["noise"]), 1)
        if sample or not shows_bad_rows:
            outputs["log_prob"] = tensors.select(
                is_bad, tf.constant(np.nan, log_prob.dtype), log_prob
            )
        for name, row in step.interface.action.rows.items():
            if row.dtype.kind in "fi":
                mark = np.nan if row.dtype.kind == "f" else np.iinfo(row.dtype).min
                outputs[name] = tensors.select(is_bad, tf.constant(mark, row.dtype), outputs[name])
        return {NEXT + name if name in example else name: x for name, x in outputs.items()}

    model = _convert(run, example)
    session = start_session(model)
    for rows in (slice(None), slice(1, 2)):  # The second call goes on from the first one's state.
        inputs = {name: array[rows] for name, array in example.items()}
        expected = {name: np.asarray(value) for name, value in run(inputs).items()}
        got = call(session, inputs)
        checking.require_close(got, expected, "The ONNX graph differs from the policy")
        example |= {name: got[NEXT + name] for name in step.interface.state.rows}
        if step.interface.has_state:
            example["first"] = ~example["first"]
    with files.atomic_path(path) as scratch:
        scratch.write_bytes(model)


def require_extra() -> None:
    """Raises `ImportError`, with the line that installs it, if the extra is missing."""
    extras.require("onnx", "ONNX", "onnxruntime", "tf2onnx")


def start_session(model: bytes) -> Any:
    """Loads a graph into onnxruntime."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with _blamed("onnxruntime cannot load the policy's graph"):
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def call(session: Any, inputs: Arrays) -> Arrays:
    """The outputs by name."""
    with _blamed("The ONNX graph fails on valid input"):
        outputs = session.run(None, inputs)
    return {each.name: value for each, value in zip(session.get_outputs(), outputs, strict=True)}


def _convert(run: Callable[[Tensors], Tensors], example: Arrays) -> bytes:
    import onnx
    import tf2onnx

    shapes: dict[str, tf.TensorShape] = {}

    def flat(*leaves: tf.Tensor) -> list[tf.Tensor]:
        outputs = run(dict(zip(example, leaves, strict=True)))
        shapes.update({name: value.shape for name, value in outputs.items()})
        return [tf.identity(value) for value in outputs.values()]

    specs = [
        tf.TensorSpec((None, *array.shape[1:]), array.dtype, f"input_{index}")
        for index, array in enumerate(example.values())
    ]
    function = lowering.trace(GREEDY, flat, specs)
    # Further inputs are tensors that a layer holds, which must become constants.
    inputs = [each.name for each in function.inputs[: len(specs)]]
    ends = {"input_names": inputs, "output_names": [each.name for each in function.outputs]}
    with _blamed("The policy does not convert to ONNX"), _without_logs():
        frozen = tf2onnx.tf_loader.from_function(function, **ends)
        model, _ = tf2onnx.convert.from_graph_def(
            frozen, **ends, opset=_OPSET, custom_op_handlers=onnx_gaps.handlers()
        )
    graph = model.graph
    standard = {each.name for each in onnx.defs.get_all_schemas()}
    if unknown := {node.op_type for node in graph.node} - standard:  # tf2onnx passes these on.
        raise ValueError(f"The policy does not convert to ONNX, which lacks {sorted(unknown)}.")
    # Some runtimes refuse a file that so much as names an operator set that they do not have.
    used = {node.domain for node in graph.node}
    for unused in [each for each in model.opset_import if each.domain not in used]:
        model.opset_import.remove(unused)
    names = dict(zip((each.name for each in graph.output), shapes, strict=True))
    names |= dict(zip(inputs, example, strict=True))
    _rename(graph, names)
    for value in (*graph.input, *graph.output):
        shape = example[value.name].shape if value.name in example else shapes[value.name]
        axes = value.type.tensor_type.shape.dim
        del axes[:]
        axes.add().dim_param = _BATCH
        for size in shape[1:]:
            axes.add().dim_value = size
    return model.SerializeToString()


def _rename(graph: Any, names: dict[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for attribute in node.attribute:  # The body of a loop may read the outer graph's tensors.
            if attribute.HasField("g"):
                _rename(attribute.g, names)


@contextlib.contextmanager
def _blamed(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Neither library has a class for all its errors.
        reason = re.sub(r"\s+", " ", str(error))[:300]
        raise ValueError(f"{problem}: {reason or type(error).__name__}") from error


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """tf2onnx logs a traceback for each operation that it lacks, and we name those."""
    loggers = [logging.getLogger(name) for name in ("tf2onnx", "tensorflow")]
    levels = [each.level for each in loggers]
    try:
        for each in loggers:
            each.setLevel(logging.CRITICAL)
        yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
