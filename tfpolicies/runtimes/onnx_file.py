"""Exports a policy as one ONNX file, through tf2onnx."""

from __future__ import annotations

import contextlib
import logging
import math
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import rows
from tfpolicies._system import extras, files
from tfpolicies._system.compat import Concrete
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes import onnx_gaps
from tfpolicies.runtimes.interface import GREEDY, SAMPLE, Arrays, Row, Runtime
from tfpolicies.runtimes.step import NamedStep, Tensors, step_weights
from tfpolicies.runtimes.verify import BATCH_SIZE, verify

_NEXT = "next_"  # A graph has one tensor of each name, so the state that it returns has this.
_OPSET = 17
_LARGE_WEIGHT = 2**17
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
    step, signature = NamedStep(policy, for_server=False), SAMPLE if sample else GREEDY
    extras.require("onnx", "ONNX", "onnxruntime", "tf2onnx")
    if sample and not policy.noise_size:
        raise ValueError(f"sample: this {type(policy).__name__} draws nothing, so takes no noise.")
    greedy, sampling = (step.interface.signatures[name] for name in (GREEDY, SAMPLE))
    greedy.outputs["log_prob"] = sampling.outputs["log_prob"]
    del sampling.inputs["seed"]  # The seed's hash does not convert.
    sampling.inputs["noise"] = Row((policy.noise_size,), np.dtype(np.float32))

    # The converter copies its graph many times over, so large weights join it afterwards.
    weights = enumerate(step_weights(policy))
    large = {f"weight/{index}": x for index, x in weights if math.prod(x.shape) >= _LARGE_WEIGHT}
    function = step.trace(signature, None, lambda inputs: _marked(step, signature, inputs), large)
    model = _convert(function, list(step.interface.signatures[signature].inputs), large)
    run, random = runtime(model), np.random.default_rng(0)
    for size in (BATCH_SIZE, 1):
        noise = random.standard_normal((size, policy.noise_size), np.float32)
        verify(step, run, [signature], step.interface.example(size) | {"noise": noise}, "ONNX")
    with files.atomic_path(path) as scratch:
        scratch.write_bytes(model)


def runtime(model: bytes) -> Runtime:
    """Loads a graph into onnxruntime. It has one signature, and its state gets its own names."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with _blamed("onnxruntime cannot load the policy's graph"):
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [each.name.removeprefix(_NEXT) for each in session.get_outputs()]

    def run(_: str, arrays: Arrays) -> Arrays:
        with _blamed("The ONNX graph fails on valid input"):
            values = session.run(None, {x.name: arrays[x.name] for x in session.get_inputs()})
        return dict(zip(names, values, strict=True))

    return run


def _marked(step: NamedStep, signature: str, inputs: Tensors) -> Tensors:
    """The graph's outputs, in which a bad row shows in each action that can show it."""
    outputs, actions = step(signature, inputs), step.interface.action.rows
    is_bad = tf.math.is_nan(log_prob := outputs.pop("log_prob"))
    if signature == SAMPLE:
        is_bad |= ~tf.reduce_all(tf.math.is_finite(inputs["noise"]), 1)
    if signature == SAMPLE or any(row.dtype.kind not in "fi" for row in actions.values()):
        outputs["log_prob"] = rows.select_rows(
            is_bad, tf.constant(np.nan, log_prob.dtype), log_prob
        )
    for name, row in actions.items():
        if row.dtype.kind in "fi":
            mark = np.nan if row.dtype.kind == "f" else np.iinfo(row.dtype).min
            outputs[name] = rows.select_rows(is_bad, tf.constant(mark, row.dtype), outputs[name])
    return {_NEXT + name if name in inputs else name: x for name, x in outputs.items()}


def _convert(
    function: Concrete, input_names: list[str], weights: dict[str, keras.Variable]
) -> bytes:
    import onnx
    import tf2onnx

    # Further inputs are tensors that a layer holds, which must become constants.
    inputs, outputs = (
        dict(zip([*input_names, *weights], function.inputs)),
        function.graph.structured_outputs,
    )
    ends = {
        "input_names": [each.name for each in inputs.values()],
        "output_names": [each.name for each in outputs.values()],
    }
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
    names = dict(zip((each.name for each in graph.output), outputs, strict=True))
    _rename(graph, names | {each.name: name for name, each in inputs.items()})
    for value in [each for each in graph.input if each.name in weights]:
        graph.initializer.append(
            onnx.numpy_helper.from_array(weights[value.name].numpy(), value.name)
        )
        graph.input.remove(value)
    for value in (*graph.input, *graph.output):
        axes = value.type.tensor_type.shape.dim
        del axes[:]
        axes.add().dim_param = _BATCH
        for size in (inputs | outputs)[value.name].shape[1:]:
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
