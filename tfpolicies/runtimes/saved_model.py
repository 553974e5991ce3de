"""Exports a policy as a SavedModel that TF Serving takes as it is."""

import contextlib
import functools
import gc
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging
from tensorflow.core.protobuf import saved_model_pb2

from tfpolicies._core import graphs
from tfpolicies._core.graphs import Concrete
from tfpolicies._core.layers import tf_variables
from tfpolicies._system import compat
from tfpolicies._system.files import PathLike
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.runtimes import (
    checking,
    checksums,
    metadata,
    probes,
    refusals,
    session,
    signatures,
    versions,
    warmup,
)
from tfpolicies.runtimes.interface import (
    GREEDY,
    LOG_PROB,
    PARTS,
    RESCORE,
    SAMPLE,
    Arrays,
    Interface,
    Part,
)
from tfpolicies.specs import Nest


def export(
    policy: Policy,
    base_dir: PathLike,
    version: int | None = None,
    *,
    keep: int | None = None,
    mark_bad_rows: bool = False,
) -> str:
    """Publishes the whole policy as a new version, which runs with TensorFlow alone.

    The version appears by one rename, after it has been loaded into the server's runtime and
    compared with `policy`. So it is safe to export into a directory that is being served.

    Args:
        policy: The policy. Its weights must not change during the call.
        base_dir: The local directory that holds the versions; it is made if need be.
        version: The number to publish. Default: one more than the highest there, from 1.
        keep: If given, delete this library's versions but the highest `keep` and the new one.
        mark_bad_rows: Give each signature the bool output `valid`, which is false for a row
            with a bad observation or state. By default such a row fails its batch, which on a
            server that batches holds other clients' rows too.

    Returns:
        The version's directory.

    Raises:
        FileExistsError: `version` is taken.
        ValueError: TF Serving could not run the policy, or its outputs are NaN.
    """
    require_policy(policy, "policy")
    if not isinstance(mark_bad_rows, (bool, np.bool_)):
        raise TypeError(f"mark_bad_rows: expected True or False, got {mark_bad_rows!r}.")
    observation, action, state, info = (getattr(policy, f"{part}_spec") for part in PARTS)
    interface = Interface(observation, action, state, info, bool(mark_bad_rows))
    write = functools.partial(_write, policy, interface)
    with without_name_warnings(), _without_cudnn(policy):
        return str(versions.publish(write, base_dir, version, keep))


@contextlib.contextmanager
def without_name_warnings() -> Iterator[None]:
    """TensorFlow warns that it renames inputs such as `observation/goal`. Signatures keep them."""
    logger = logging.get_absl_logger()
    is_news = lambda record: "not a valid tf.function parameter name" not in str(record.msg)
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


@contextlib.contextmanager
def _without_cudnn(policy: Policy) -> Iterator[None]:
    """Where it sees a GPU, Keras traces an LSTM or a GRU into an op that no CPU can run."""
    layers = compat.all_layers(policy)
    settings = [(layer, layer.use_cudnn) for layer in layers if getattr(layer, "use_cudnn", False)]
    try:
        for layer, _ in settings:
            layer.use_cudnn = False
        yield
    finally:
        for layer, setting in settings:
            layer.use_cudnn = setting


def _write(policy: Policy, interface: Interface, path: pathlib.Path) -> None:
    interface.rules = refusals.find_rules(policy, interface)
    interface.add_scoring(signatures.choices(policy, interface))
    functions = signatures.trace(policy, interface)
    for function in functions.values():
        checking.check_ops(function.graph.as_graph_def())
    # Only plain variables: a module that tracks a Keras model does not load in the server.
    module = tf.Module()
    module.weights = _variables(policy, functions)
    module.tables = _tables(functions)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(module, str(path), functions, options)
    except tf.errors.OpError as error:  # How TensorFlow reports a full or failing disk.
        raise OSError(f"Cannot write to {path.parent}: {session.reason(error)}") from error
    _describe(path, interface)

    model = session.SessionModel(path)
    try:
        checking.check(model, interface, path)
        try:
            with graphs.without_new_traces():
                _compare(policy, model, interface)
        except (ValueError, tf.errors.OpError):
            # Op by op, low precision may be rounded otherwise, so the policy's graphs decide.
            _compare(policy, model, interface)
        arrays = probes.inputs(interface, 1)
        arrays = {**model.run(SAMPLE, arrays), **arrays}
        requests = {name: checking.inputs_of(name, arrays, model, interface) for name in functions}
        warmup.write(path, requests)
    finally:
        model.close()


def _variables(policy: Policy, functions: dict[str, Concrete]) -> list[tf.Variable]:
    """Each variable once, including any that a custom layer uses without telling Keras."""
    listed = tf_variables(policy.variables)
    used = [variable for function in functions.values() for variable in function.variables]
    variables = list({id(variable): variable for variable in (*listed, *used)}.values())
    for variable in variables:
        if variable.dtype.is_floating and np.isnan(variable.numpy()).any():
            raise ValueError(f"The policy's weight {variable.name} holds NaN; it has diverged.")
    unread = set(map(id, signatures.constants(policy))) - set(map(id, used))
    return [variable for variable in variables if id(variable) not in unread]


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
    """Stores the specs: in an asset for local readers, and in the signatures for remote ones."""
    manifest = path / versions.MANIFEST
    manifest.parent.mkdir()
    manifest.write_text(interface.to_json() + "\n", encoding="ascii")
    graph = path / versions.GRAPH
    saved = saved_model_pb2.SavedModel.FromString(graph.read_bytes())
    metadata.attach(saved.meta_graphs[0].signature_def, interface)
    graph.write_bytes(saved.SerializeToString(deterministic=True))
    (path / "fingerprint.pb").unlink(missing_ok=True)  # Optional, and now out of date.
    checksums.record(path)


def _compare(policy: Policy, model: session.SessionModel, interface: Interface) -> None:
    """Takes a step from a fresh state and one from a used state, live and from the files."""
    arrays = probes.inputs(interface, checking.BATCH_SIZE)
    observations = probes.observations(interface, checking.BATCH_SIZE)
    memory: dict[str, Any] = {}
    for _ in range(2 if interface.has_state else 1):
        if interface.has_state:
            state = memory.get("state", interface.state.zeros([checking.BATCH_SIZE]))
            memory = {"state": state, "first": arrays["first"]}
        step = policy.act(observations, **memory, seed=arrays["seed"])
        greedy = policy.act(observations, **memory, deterministic=True)
        action, state = _arrays(interface.action, step.action), _arrays(interface.state, step.state)
        info = _arrays(interface.info, step.info)
        sampled = {**action, **state, **info, "log_prob": np.asarray(step.log_prob)}
        chosen = _arrays(interface.action, greedy.action)
        rescored = policy.log_probs(observations, step.action, **memory, info=step.info)
        if policy.needs_info:
            scored, scores = chosen, greedy.log_prob
        else:
            scored, scores = action, policy.log_probs(observations, step.action, **memory)
        for signature, given, wanted in (
            (SAMPLE, {}, sampled),
            (GREEDY, {}, chosen | _arrays(interface.state, greedy.state)),
            (LOG_PROB, scored, {"log_prob": np.asarray(scores)}),
            (RESCORE, action | info, {"log_prob": np.asarray(rescored)}),
        ):
            got = model.run(signature, arrays | given)
            checking.require_close(got, wanted, f"The export's {signature} differs from the policy")
        arrays.update(state, first=np.arange(checking.BATCH_SIZE) == 0)
        memory["state"] = step.state


def _arrays(part: Part, value: Nest) -> Arrays:
    leaves = part.by_name(part.flatten(value))
    return {name: np.asarray(leaf).astype(part.rows[name].dtype) for name, leaf in leaves.items()}
