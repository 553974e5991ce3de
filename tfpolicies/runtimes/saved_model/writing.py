"""Exports a policy as a SavedModel that TF Serving takes as it is."""

import contextlib
import functools
import gc
import pathlib

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfpolicies._core import portable
from tfpolicies._core.layers import tf_variables
from tfpolicies._system.compat import Concrete
from tfpolicies._system.files import PathLike
from tfpolicies._system.notices import warn_once
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes.interface import TEMPERED, Interface
from tfpolicies.runtimes.saved_model import checking, metadata, policy_saver, session, versions
from tfpolicies.runtimes.step import (
    NamedStep,
    Tensors,
    choices,
    has_entropy,
    refuse_nan,
    without_name_warnings,
)
from tfpolicies.runtimes.verify import BATCH_SIZE, verify


def export(
    policy: Policy,
    base_dir: PathLike,
    version: int | None = None,
    *,
    keep: int | None = None,
    mark_bad_rows: bool = False,
    tf_agents_signatures: bool = False,
) -> str:
    """Publishes the whole policy as a new version, which runs with TensorFlow alone.

    The version appears by one rename, after it has been loaded into the server's runtime and
    compared with `policy`. So it is safe to export into a directory that is being served.

    Args:
        policy: The policy. Its weights must not change during the call.
        base_dir: The local directory that holds the versions; it is made if need be.
        version: The number to publish. Default: one more than the highest there, from 1.
        keep: If given, delete this library's versions but the highest `keep` and the new one.
            That includes any version that a server's config pins or labels.
        mark_bad_rows: Give each signature the bool output `valid`, which is false for a row
            with a bad observation or state. By default such a row fails its batch, which on a
            server that batches holds other clients' rows too.
        tf_agents_signatures: Add `action` and `get_initial_state`, for the clients of a TF-Agents
            `PolicySaver`. They get the greedy action, unless an import's original drew.

    Returns:
        The version's directory.

    Raises:
        FileExistsError: `version` is taken.
        ValueError: TF Serving could not run the policy, or its outputs are NaN; or the `action` of
            an import's original cannot be matched.
    """
    flags = {"mark_bad_rows": mark_bad_rows, "tf_agents_signatures": tf_agents_signatures}
    for name, flag in flags.items():
        if not isinstance(flag, (bool, np.bool_)):
            raise TypeError(f"{name}: expected True or False, got {flag!r}.")
    step = NamedStep(policy, for_server=True, marks_bad_rows=bool(mark_bad_rows))
    saver = policy_saver.Signatures(policy) if tf_agents_signatures else None
    write = functools.partial(_write_checked, step, saver)
    return str(versions.publish(write, base_dir, version, keep))


def _write_checked(
    step: NamedStep, saver: policy_saver.Signatures | None, path: pathlib.Path
) -> None:
    interface = step.interface
    # These come first, since they name any layer that a CPU cannot run.
    functions = {name: _trace(step, name) for name in interface.signatures}
    with tf.device("CPU"), portable.operations(step.policy):
        interface.rules = step.find_rules()
        interface.add_scoring(choices(step.policy, interface))
    functions |= {x: _trace(step, x) for x in interface.signatures if x not in functions}
    try:
        interface.add_tempered(has_entropy(step.policy))
        functions[TEMPERED] = _trace(step, TEMPERED)
    except (NotImplementedError, TypeError, ValueError) as error:  # A user's policy may take none.
        interface.signatures.pop(TEMPERED, None)
        interface.has_entropy = None
        warn_once(f"The export takes no temperature, and has no signature {TEMPERED}: {error}")
    _write(step, functions | (saver.trace(_checked_shapes) if saver else {}), path)
    with contextlib.closing(session.SessionModel(path)) as model:
        checking.check(model, interface)
        verify(step, model.run, interface.signatures, interface.example(BATCH_SIZE), "The export")
        checking.write_warmup(model, interface, saver.verify(model.run) if saver else {})


def _write(step: NamedStep, functions: dict[str, Concrete], path: pathlib.Path) -> None:
    # Only plain variables: a module that tracks a Keras model does not load in the server.
    module = tf.Module()
    module.weights = _variables(step.policy, functions)
    module.tables = _tables(functions)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        with without_name_warnings():
            tf.saved_model.save(module, str(path), functions, options)
    except tf.errors.OpError as error:  # How TensorFlow reports a full or failing disk.
        raise OSError(f"Cannot write to {path.parent}: {session.reason(error)}") from error
    _describe(path, step.interface)


def _trace(step: NamedStep, signature: str) -> Concrete:
    rows = step.interface.signatures[signature].outputs

    def function(inputs: Tensors) -> Tensors:
        outputs = step(signature, _checked_shapes(inputs))
        return {name: tf.ensure_shape(x, (None, *rows[name].shape)) for name, x in outputs.items()}

    traced = step.trace(signature, None, function)
    checking.check_ops(traced.graph.as_graph_def())  # Some of those would not even save.
    return traced


def _checked_shapes(inputs: Tensors) -> Tensors:
    """A server feeds whatever shape it is sent, and a wrong one could broadcast unnoticed."""
    shaped = {name: tf.ensure_shape(tensor, tensor.shape) for name, tensor in inputs.items()}
    leader, *others = shaped
    if not others:
        return shaped
    # All shapes end to end, from one operation for each dtype and not for each input.
    found: Tensors = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in shaped.values()):
        alike = {name: tensor for name, tensor in shaped.items() if tensor.dtype == dtype}
        found.update(zip(alike, tf.shape_n(list(alike.values()))))
    shapes = tf.concat([found[name] for name in shaped], 0)
    starts = np.cumsum([tensor.shape.rank for tensor in shaped.values()])[:-1]
    sizes = tf.gather(shapes, starts)
    are_equal = tf.equal(sizes, shapes[0])
    checks = [
        tf.raw_ops.Assert(
            condition=is_equal, data=[f"{name}: expected as many rows as {leader}, got", size]
        )
        for name, size, is_equal in zip(others, tf.unstack(sizes), tf.unstack(are_equal))
    ]
    with tf.control_dependencies([tf.group(checks)]):
        return dict(zip(shaped, tf.identity_n(list(shaped.values()))))


def _variables(policy: Policy, functions: dict[str, Concrete]) -> list[tf.Variable]:
    """Each that a graph reads, including any that a custom layer uses without telling Keras."""
    used = {id(each): each for function in functions.values() for each in function.variables}
    listed = [used.pop(id(each)) for each in tf_variables(policy.variables) if id(each) in used]
    for variable in used.values():
        if variable.dtype.is_floating:
            refuse_nan(variable, variable.name)
    return [*listed, *used.values()]


def _tables(functions: dict[str, Concrete]) -> list[object]:
    """The lookup tables, and other resources but variables, that the graphs read."""
    wanted = set()
    for function in functions.values():
        handles = {id(each) for each in function.captured_inputs if each.dtype == tf.resource}
        wanted |= handles - {id(variable.handle) for variable in function.variables}
    if not wanted:
        return []
    # A handle does not lead to its table, which a closure may hold as well as a layer.
    resource = tf.saved_model.experimental.TrackableResource
    existing = [each for each in gc.get_objects() if resource in type(each).__mro__]
    return [each for each in existing if id(each.resource_handle) in wanted]


def _describe(path: pathlib.Path, interface: Interface) -> None:
    """Stores the specs: in the signatures for remote readers, and in an asset for local ones."""
    graph = path / versions.GRAPH
    saved = saved_model_pb2.SavedModel.FromString(graph.read_bytes())
    metadata.attach(saved.meta_graphs[0].signature_def, interface)
    graph.write_bytes(saved.SerializeToString(deterministic=True))
    (path / "fingerprint.pb").unlink(missing_ok=True)  # Optional, and now out of date.
    versions.write_manifest(path, interface)
