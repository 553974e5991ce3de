"""Runs a SavedModel as TF Serving does: its graph in a Session, with no Python objects revived."""

import pathlib
import re
import threading
from collections.abc import Callable, Mapping

import tensorflow as tf
from google.protobuf import message
from tensorflow.core.protobuf import saved_model_pb2

from tfpolicies._system import compat, forks
from tfpolicies.runtimes.interface import Arrays
from tfpolicies.runtimes.saved_model import metadata, versions
from tfpolicies.specs import Array

_INIT_SIGNATURE = "__saved_model_init_op"
# A second thread pool, which TensorFlow starts on first use. A forked child has lost the first.
_ON_SPARE_POOL = tf.compat.v1.RunOptions(experimental={"use_run_handler_pool": True})


class SessionModel:
    """One version, loaded. It may be called from several threads, and in a forked child.

    Args:
        path: The version's directory.
        may_use_gpu: By default it runs on the CPU, so that a check finds the same on any machine.

    Attributes:
        meta_graph: The `MetaGraphDef` tagged `serve`.
        signatures: Its signatures' tensors.
    """

    def __init__(self, path: pathlib.Path, may_use_gpu: bool = False) -> None:
        versions.require_whole(path)
        versions.require_unchanged(path)
        self.path, self.meta_graph = path, _read_meta_graph(path)
        self._functions: dict[str, Callable[[Mapping[str, Array]], Arrays]] = {}
        self._lock = threading.Lock()
        forks.note_tensorflow_started()
        try:
            self._session = _restore(self.meta_graph, path, may_use_gpu)
        except (tf.errors.OpError, ValueError, KeyError) as error:
            raise ValueError(
                f"The export {path} is corrupt, or needs a newer TensorFlow: {reason(error)}"
            ) from error
        self.signatures = metadata.signatures(self.meta_graph.signature_def)

    def run(self, signature: str, inputs: Mapping[str, Array]) -> Arrays:
        """Calls a signature with arrays of its exact dtypes. Raises the runtime's `OpError`."""
        forked, thread = forks.needs_spare_pool(), threading.get_ident()
        forks.session_users.add(thread)
        try:
            if forked:
                found = self.meta_graph.signature_def[signature]
                wanted = {name: info.name for name, info in found.outputs.items()}
                given = {info.name: inputs[name] for name, info in found.inputs.items()}
                return dict(self._session.run(wanted, given, _ON_SPARE_POOL))
            return (self._functions.get(signature) or self._prepare(signature))(inputs)
        finally:
            forks.session_users.discard(thread)

    def close(self) -> None:
        """Frees the weights."""
        self._functions.clear()
        self._session.close()

    def _prepare(self, signature: str) -> Callable[[Mapping[str, Array]], Arrays]:
        found = self.meta_graph.signature_def[signature]
        feeds, fetches = sorted(found.inputs), sorted(found.outputs)
        with self._lock:
            function = compat.session_callable(
                self._session,
                [found.inputs[name].name for name in feeds],
                [found.outputs[name].name for name in fetches],
            )
        return self._functions.setdefault(
            signature, lambda inputs: dict(zip(fetches, function(*[inputs[x] for x in feeds])))
        )


def reason(error: Exception | str) -> str:
    """The runtime's own sentence, without the node names and stacks around it."""
    text = str(getattr(error, "message", error))
    if failed := re.search(r"assertion failed: \[(.*)\]", text):
        return failed[1].replace("] [", " ")
    lines = re.sub(r"\{\{.*?\}\}", "", text).splitlines()
    wrapping = ("Graph execution error", "Detected at node", "Node: ", " ", "\t")
    return next((line for line in lines if line and not line.startswith(wrapping)), text.strip())


def _read_meta_graph(path: pathlib.Path) -> tf.compat.v1.MetaGraphDef:
    try:
        model = saved_model_pb2.SavedModel.FromString((path / versions.GRAPH).read_bytes())
    except message.DecodeError:
        raise ValueError(f"The export {path} is corrupt: cannot parse {versions.GRAPH}.") from None
    for meta_graph in model.meta_graphs:
        if set(meta_graph.meta_info_def.tags) == {"serve"}:
            return meta_graph
    raise ValueError(f"The export {path} is corrupt: {versions.GRAPH} has no graph tagged 'serve'.")


def _restore(
    meta_graph: tf.compat.v1.MetaGraphDef, path: pathlib.Path, may_use_gpu: bool
) -> tf.compat.v1.Session:
    options = _ON_SPARE_POOL if forks.needs_spare_pool() else None
    graph = tf.Graph()
    with graph.as_default():
        tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
    # -1 runs ops on the calling thread; handing small ones to a pool takes longer than they do.
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1, allow_soft_placement=True)
    config.device_count.update({} if may_use_gpu else {"GPU": 0})
    # This pass converts the graph to MLIR and back, which takes a third of a first call.
    config.graph_options.rewrite_options.disable_tfg_optimizer = True
    session = tf.compat.v1.Session(graph=graph, config=config)
    saver = meta_graph.saver_def
    with versions.loadable(path.absolute() / "variables") as weights:
        prefix = {saver.filename_tensor_name: str(weights / "variables")}
        session.run(saver.restore_op_name, prefix, options)
    if _INIT_SIGNATURE in meta_graph.signature_def:  # It fills lookup tables.
        assets = {
            asset.tensor_info.name: str(path.absolute() / "assets" / asset.filename)
            for asset in meta_graph.asset_file_def
        }
        initializer = meta_graph.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE]
        operation = graph.as_graph_element(initializer.name)
        if operation.type != "NoOp" or operation.control_inputs:  # Even an empty run is slow.
            session.run(operation, assets, options)
    return session
