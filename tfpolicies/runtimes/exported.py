"""An export directory as a local policy."""

import pathlib
from collections.abc import Sequence

import tensorflow as tf

from tfpolicies._system.files import PathLike
from tfpolicies.runtimes import client, session, versions
from tfpolicies.runtimes.interface import Arrays


def load_export(directory: PathLike) -> "ExportedPolicy":
    """Loads an export into the runtime that TF Serving uses, without Keras models or TFP.

    Args:
        directory: One version, or a base directory, whose newest version is taken.

    Returns:
        A policy with `act`, `actions`, `actions_and_log_probs`, `log_probs`, `initial_state`
        and the specs. It takes and gives NumPy arrays.

    Raises:
        FileNotFoundError: There is no export.
        ValueError: It is incomplete, corrupt or from a newer tfpolicies; the message says which.
    """
    return ExportedPolicy(versions.find(directory))


class ExportedPolicy(client.Client):
    """What `load_export` returns.

    Attributes:
        directory: The version that was loaded.
    """

    def __init__(self, path: pathlib.Path) -> None:
        interface = versions.read_manifest(path)
        self._model = session.SessionModel(path)
        super().__init__(interface, self._model.meta_graph.signature_def)
        self.directory = str(path)
        self._closed = False
        for name in interface.signatures:
            if name not in self._signatures:
                raise ValueError(f"The export {path} is corrupt: it has no signature {name!r}.")

    def close(self) -> None:
        """Frees the weights."""
        self._closed = True
        self._model.close()

    def _run(self, signatures: Sequence[str], inputs: Arrays) -> Arrays:
        if self._closed:
            raise ValueError("The policy is closed.")
        try:
            return client.in_turn(self._model.run, self._interface, signatures, inputs)
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(session.reason(error)) from None
