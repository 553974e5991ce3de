"""Tests a version against what TF Serving needs and what clients are promised."""

import contextlib
import pathlib
import re
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from tfpolicies._system import compat
from tfpolicies.runtimes import metadata, probes, session, warmup
from tfpolicies.runtimes.interface import GREEDY, LOG_PROB, SAMPLE, Arrays, Interface

BATCH_SIZE = 5

_MIXES_ROWS = "In {}, a row's result depends on its batch or on earlier calls"
_STATEFUL_RANDOM = re.compile(
    r"Random(?!Dataset)|Multinomial|(Parameterized)?TruncatedNormal|Rng|NonDeterministicInts"
    r"|Stateful(Random|StandardNormal|TruncatedNormal|Uniform)"
)


def check(model: session.SessionModel, interface: Interface, path: pathlib.Path) -> None:
    """Raises `ValueError` for the first rule that a loaded version breaks."""
    check_ops(model.meta_graph.graph_def)
    _check_signatures(model.meta_graph.signature_def, interface)
    try:
        _check_behaviour(model, interface)
        _check_rows_apart(model, interface)
        replay_warmup(model, path)
    except tf.errors.OpError as error:
        raise ValueError(f"The export fails on valid input: {session.reason(error)}") from error


def check_ops(graph_def: tf.compat.v1.GraphDef) -> None:
    """Raises if the graph holds an op that a server cannot run, or would run differently."""
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]
    ops = {node.op for node in nodes}
    if compat.requires_xla(graph_def) or _matching(ops, "_?Xla"):
        raise ValueError(
            "The policy uses XLA, which TF Serving has switched off. Remove jit_compile=True."
        )
    if found := _matching(ops, "(Eager)?PyFunc"):
        raise ValueError(
            f"The policy calls Python ({found}), which TF Serving cannot do. Replace "
            "tf.py_function and tf.numpy_function with TensorFlow ops."
        )
    if found := _matching(ops, "Cudnn"):
        raise ValueError(
            f"The policy uses {found}, which a server without a GPU cannot run. Make its LSTM "
            "and GRU layers with use_cudnn=False."
        )
    if found := _matching(ops, _STATEFUL_RANDOM):
        raise ValueError(
            f"The policy draws random numbers that no seed controls ({found}). "
            "All noise must come from the step's seed."
        )


def replay_warmup(model: session.SessionModel, path: pathlib.Path) -> None:
    """Runs the warm-up requests. A server refuses a version in which one fails."""
    known = metadata.signatures(model.meta_graph.signature_def)
    for signature, inputs in warmup.read(path):
        if signature not in known or set(inputs) != set(known[signature].inputs):
            raise ValueError(f"A warm-up request does not fit the signature {signature!r}.")
        model.run(signature, inputs)


def inputs_of(
    signature: str, arrays: Arrays, model: session.SessionModel, interface: Interface
) -> Arrays:
    """Those of `arrays` that a signature takes. `log_prob` gets greedy actions, which all score."""
    if signature == LOG_PROB:
        greedy = model.run(GREEDY, arrays)
        arrays = arrays | {name: greedy[name] for name in interface.action.rows}
    return probes.select(arrays, interface, signature)


def require_close(actual: Arrays, expected: Arrays, problem: str) -> None:
    """Raises unless each expected array is matched, within the rounding of another runtime."""
    for name, wanted in expected.items():
        got = actual[name]
        if got.shape != wanted.shape:
            raise ValueError(f"{problem}: {name} has shape {got.shape}, not {wanted.shape}.")
        # Wide enough for one step of float16, and for a GPU's reduced-precision products.
        same = np.isclose(got, wanted, 2e-3, 1e-3) if got.dtype.kind == "f" else got == wanted
        if not same.all():
            raise ValueError(f"{problem}: {name} has {got[~same][0]}, not {wanted[~same][0]}.")


def _matching(ops: Iterable[str], pattern: "str | re.Pattern[str]") -> str:
    return ", ".join(sorted(op for op in ops if re.match(pattern, op)))


def _check_signatures(signature_defs: metadata.SignatureDefs, interface: Interface) -> None:
    found = metadata.signatures(signature_defs)
    for name, wanted in interface.signatures.items():
        if name not in found:
            raise ValueError(f"The export has no signature {name!r}.")
        for rows, wanted_rows in zip(found[name], wanted):
            if set(rows) != set(wanted_rows):
                raise ValueError(f"{name}: expected {sorted(wanted_rows)}, got {sorted(rows)}.")
            for key, row in rows.items():
                if key != "log_prob" and row != wanted_rows[key]:
                    raise ValueError(f"{name}: {key} should be {wanted_rows[key]}, got {row}.")
        definition = signature_defs[name]
        for key, info in (*definition.inputs.items(), *definition.outputs.items()):
            if [axis.size for axis in info.tensor_shape.dim[:1]] != [-1]:
                raise ValueError(f"{name}: {key} has no batch axis, which batching needs.")


def _check_behaviour(model: session.SessionModel, interface: Interface) -> None:
    arrays = probes.inputs(interface, BATCH_SIZE)
    for signature in dict.fromkeys([SAMPLE, *interface.signatures]):
        inputs = inputs_of(signature, arrays, model, interface)
        outputs = model.run(signature, inputs)
        _check_values(outputs, interface, signature)
        for rows in (np.arange(BATCH_SIZE)[::-1], [BATCH_SIZE - 2]):
            require_close(
                model.run(signature, {name: array[rows] for name, array in inputs.items()}),
                {name: array[rows] for name, array in outputs.items()},
                _MIXES_ROWS.format(signature),
            )
        if signature == SAMPLE:  # Go on from this step, so that the state is not all zeros.
            arrays.update(outputs, first=np.arange(BATCH_SIZE) == 0)


def _check_rows_apart(model: session.SessionModel, interface: Interface) -> None:
    """Looks for mixing among rows that differ as widely as the space allows.

    Such rows need not make sense to the policy, so only a dependence between them counts.
    """
    arrays = _widest_accepted(model, interface)
    for signature in (SAMPLE, GREEDY, LOG_PROB):
        try:
            inputs = inputs_of(signature, arrays, model, interface)
            outputs = model.run(signature, inputs)
            # Among copies of itself, not alone: batches of one size are rounded alike.
            apart = [
                model.run(signature, {name: a[[row] * BATCH_SIZE] for name, a in inputs.items()})
                for row in range(BATCH_SIZE)
            ]
        except tf.errors.OpError:
            return
        for name, array in outputs.items():
            own = np.stack([each[name][row] for row, each in enumerate(apart)])
            require_close(
                {name: np.nan_to_num(own)},
                {name: np.nan_to_num(array)},
                _MIXES_ROWS.format(signature),
            )
        if signature == SAMPLE:
            arrays.update(outputs, first=np.arange(BATCH_SIZE) == 0)


def _widest_accepted(model: session.SessionModel, interface: Interface) -> Arrays:
    """The inputs of `sample`, spread out but for any leaf that the export then refuses.

    That may be a mask that the manifest does not list, and that now allows nothing.
    """
    arrays = probes.inputs(interface, BATCH_SIZE)
    far_apart = probes.spread(interface, BATCH_SIZE)
    with contextlib.suppress(tf.errors.OpError):
        model.run(SAMPLE, arrays | far_apart)
        return arrays | far_apart
    for name, spread in far_apart.items():
        with contextlib.suppress(tf.errors.OpError):
            model.run(SAMPLE, {**arrays, name: spread})
            arrays[name] = spread
    return arrays


def _check_values(outputs: Arrays, interface: Interface, signature: str) -> None:
    for name, array in outputs.items():
        if np.shape(array)[:1] != (BATCH_SIZE,):
            raise ValueError(f"{signature}: {name} does not have one row for each input row.")
        if np.isnan(array).any():
            raise ValueError(f"{signature}: {name} is NaN for a valid observation.")
        if name in interface.action.rows and np.isinf(array).any():
            raise ValueError(f"{signature}: {name} is infinite for a valid observation.")
    for name, spec in interface.action.by_name(interface.action.specs).items():
        # An unsquashed Gaussian may leave its box, so only whole-numbered actions are held to it.
        if name in outputs and not spec.is_continuous and not spec.contains(outputs[name]):
            raise ValueError(f"{signature}: {name} is outside the action space {spec}.")
