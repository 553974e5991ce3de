"""Tests a version against what TF Serving needs and what clients are promised."""

import contextlib
import pathlib
import re

import numpy as np
import tensorflow as tf
from google.protobuf import message
from tensorflow_serving.apis import prediction_log_pb2

from tfpolicies._core import examples
from tfpolicies._system import compat
from tfpolicies.networks.saver_names import ACTION
from tfpolicies.runtimes.interface import GREEDY, LOG_PROB, SAMPLE, Arrays, Interface
from tfpolicies.runtimes.saved_model import versions
from tfpolicies.runtimes.saved_model.session import SessionModel, reason
from tfpolicies.runtimes.verify import BATCH_SIZE, play, require_close

_MOST_WARMUPS = 1000  # The server refuses a version that has more.
# Each pattern for the names of operations, and why it is refused.
_REFUSED = {
    "(Eager)?PyFunc": (
        "The policy calls Python ({}), which TF Serving cannot do. Replace tf.py_function and "
        "tf.numpy_function with TensorFlow ops."
    ),
    "Cudnn": (
        "The policy uses {}, which a server without a GPU cannot run. Make its LSTM and GRU "
        "layers with use_cudnn=False."
    ),
}
_UNSEEDED = {
    "Random(?!Dataset)|Multinomial|(Parameterized)?TruncatedNormal|Rng|NonDeterministicInts"
    "|Stateful(Random|StandardNormal|TruncatedNormal|Uniform)": (
        "The policy draws random numbers that no seed controls ({}). All noise must come from "
        "the step's seed."
    ),
}
_KERAS_XLA_CONVOLUTION = re.compile("_conv_xla|_run_conv")


def check(model: SessionModel, interface: Interface) -> None:
    """Raises `ValueError` for the first rule that a loaded version breaks."""
    check_ops(model.meta_graph.graph_def, may_draw=ACTION in model.signatures)
    _check_signatures(model, interface)
    try:
        _check_behaviour(model, interface)
    except tf.errors.OpError as error:
        raise ValueError(f"The export fails on valid input: {reason(error)}") from error
    with contextlib.suppress(tf.errors.OpError):
        _check_rows_apart(model, interface)
    replay_warmup(model)


def check_ops(graph_def: tf.compat.v1.GraphDef, may_draw: bool = False) -> None:
    """Raises if the graph holds an op that a server cannot run, or would run differently.

    `may_draw` allows random numbers without a seed, which TF-Agents' `action` does not take.
    """
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]
    ops = sorted({node.op for node in nodes})
    if any(map(_is_nchw, nodes)) or any(
        _KERAS_XLA_CONVOLUTION.search(function.signature.name) for function in functions
    ):
        raise ValueError(
            "The policy has a convolution that is grouped or has its channels first, in a form "
            "that a server on a CPU cannot run. Use one of Keras's own Conv layers, which are "
            "rewritten, and not a subclass; or put the channels last, in one group."
        )
    if compat.requires_xla(graph_def) or any(re.match("_?Xla", op) for op in ops):
        raise ValueError(
            "The policy uses XLA, which TF Serving has switched off. Remove jit_compile=True."
        )
    for pattern, refusal in (_REFUSED if may_draw else _REFUSED | _UNSEEDED).items():
        if found := [op for op in ops if re.match(pattern, op)]:
            raise ValueError(refusal.format(", ".join(found)))


def write_warmup(model: SessionModel, interface: Interface, others: dict[str, Arrays]) -> None:
    """Stores one request for each signature, which a server replays before it takes traffic.

    `others` has those for the signatures that the interface does not list.
    """
    calls = play(model.run, interface, interface.signatures, interface.example(1))
    with tf.io.TFRecordWriter(str(model.path / versions.WARMUP)) as writer:
        for signature, inputs in ({name: inputs for name, inputs, _ in calls} | others).items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            for name, array in inputs.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
            writer.write(log.SerializeToString(deterministic=True))


def replay_warmup(model: SessionModel) -> None:
    """Runs the stored requests, if any. A server refuses a version in which one fails."""
    for log in _read_warmup(model.path):
        request = log.predict_log.request
        signature = request.model_spec.signature_name or GREEDY
        known = model.signatures.get(signature)
        if known is None or set(request.inputs) != set(known.inputs):
            raise ValueError(f"A warm-up request does not fit the signature {signature!r}.")
        try:
            model.run(signature, {x: tf.make_ndarray(request.inputs[x]) for x in known.inputs})
        except tf.errors.OpError as error:
            raise ValueError(f"A warm-up request of {model.path} fails: {reason(error)}") from error


def _read_warmup(path: pathlib.Path) -> list[message.Message]:
    file = path.absolute() / versions.WARMUP
    try:
        records = tf.data.TFRecordDataset(str(file)).as_numpy_iterator() if file.exists() else ()
        logs = [prediction_log_pb2.PredictionLog.FromString(record) for record in records]
    except (tf.errors.DataLossError, message.DecodeError):
        raise ValueError(f"The export {path} is corrupt: cannot read {versions.WARMUP}.") from None
    if len(logs) > _MOST_WARMUPS:
        raise ValueError(f"{file} has {len(logs)} requests; TF Serving takes {_MOST_WARMUPS}.")
    return logs


def _is_nchw(node: tf.compat.v1.NodeDef) -> bool:
    layout = node.attr["data_format"].s if "data_format" in node.attr else b""
    return "Conv" in node.op and layout.startswith(b"NC")


def _check_signatures(model: SessionModel, interface: Interface) -> None:
    found = model.signatures
    for name, wanted in interface.signatures.items():
        if name not in found:
            raise ValueError(f"The export has no signature {name!r}.")
        for rows, wanted_rows in zip(found[name], wanted):
            if set(rows) != set(wanted_rows):
                raise ValueError(f"{name}: expected {sorted(wanted_rows)}, got {sorted(rows)}.")
            for key, row in rows.items():
                if key != "log_prob" and row != wanted_rows[key]:
                    raise ValueError(f"{name}: {key} should be {wanted_rows[key]}, got {row}.")
        definition = model.meta_graph.signature_def[name]
        for key, info in (*definition.inputs.items(), *definition.outputs.items()):
            if [axis.size for axis in info.tensor_shape.dim[:1]] != [-1]:
                raise ValueError(f"{name}: {key} has no batch axis, which batching needs.")


def _check_behaviour(model: SessionModel, interface: Interface) -> None:
    arrays = interface.example(BATCH_SIZE)
    for signature, inputs, outputs in play(model.run, interface, interface.signatures, arrays):
        _check_values(outputs, interface, signature)
        for rows in (np.arange(BATCH_SIZE)[::-1], [BATCH_SIZE - 2]):
            moved = model.run(signature, _take(inputs, rows))
            _require_unmixed(moved, _take(outputs, rows), signature)


def _check_rows_apart(model: SessionModel, interface: Interface) -> None:
    """Looks for mixing among rows that differ as widely as the space allows.

    Such rows need not make sense to the policy, so only a dependence between them counts.
    """
    signatures, arrays = (SAMPLE, GREEDY, LOG_PROB), _widest_accepted(model, interface)
    for signature, inputs, outputs in play(model.run, interface, signatures, arrays):
        for row in range(BATCH_SIZE):
            # Among copies of itself, not alone: batches of one size are rounded alike.
            apart = model.run(signature, _take(inputs, [row] * BATCH_SIZE))
            _require_unmixed(_take(apart, [row]), _take(outputs, [row]), signature)


def _take(arrays: Arrays, rows: list[int] | np.ndarray) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def _require_unmixed(moved: Arrays, together: Arrays, signature: str) -> None:
    got, wanted = ({name: np.nan_to_num(x[name]) for name in x} for x in (moved, together))
    problem = f"In {signature}, a row's result depends on its batch or on earlier calls"
    require_close(got, wanted, problem)


def _widest_accepted(model: SessionModel, interface: Interface) -> Arrays:
    """The inputs of `sample`, spread out but for any leaf that the export then refuses.

    That may be a mask that the manifest does not list, and that now allows nothing.
    """
    arrays, far_apart = interface.example(BATCH_SIZE), _spread(interface)
    with contextlib.suppress(tf.errors.OpError):
        model.run(SAMPLE, arrays | far_apart)
        return arrays | far_apart
    for name, spread in far_apart.items():
        with contextlib.suppress(tf.errors.OpError):
            model.run(SAMPLE, {**arrays, name: spread})
            arrays[name] = spread
    return arrays


def _spread(interface: Interface) -> Arrays:
    """The observation's tensors, with rows that are far apart. Known masks allow something."""
    part = interface.observation
    far_apart = examples.spread(part, BATCH_SIZE, np.random.default_rng(0))
    arrays = part.cast(interface.with_valid_bounds(far_apart))
    for mask in interface.rules.masks:
        flat = np.concatenate([arrays[name].reshape(BATCH_SIZE, -1) for name in mask.tensors], 1)
        rows, elements = np.nonzero(mask.empty(arrays))
        flat[rows, np.take(mask.starts, elements)] = 1
        for name in mask.tensors:
            own, flat = np.split(flat, [part.tensor_specs[name].size], 1)
            arrays[name] = own.reshape(arrays[name].shape).astype(arrays[name].dtype)
    return arrays


def _check_values(outputs: Arrays, interface: Interface, signature: str) -> None:
    for name, array in outputs.items():
        if np.shape(array)[:1] != (BATCH_SIZE,):
            raise ValueError(f"{signature}: {name} does not have one row for each input row.")
        if np.isnan(array).any():
            raise ValueError(f"{signature}: {name} is NaN for a valid observation.")
        if name in interface.action.rows and np.isinf(array).any():
            raise ValueError(f"{signature}: {name} is infinite for a valid observation.")
    for name, spec in interface.action.tensor_specs.items():
        # An unsquashed Gaussian may leave its box, so only whole-numbered actions are held to it.
        if name in outputs and not spec.is_continuous and not spec.contains(outputs[name]):
            raise ValueError(f"{signature}: {name} is outside the action space {spec}.")
