"""Plays episodes through exports as TF Serving would. As a script, it has only TensorFlow."""

import pathlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

Arrays = dict[str, Any]
Requests = list[tuple[str, Arrays]]
# In an episode's scratch directory: the version and its requests; the replies, or else the error.
JOB, RESULT = "job.pickle", "result.pickle"


def play(run: Callable[[str, Arrays], Arrays], requests: Requests) -> list[Arrays]:
    """Calls each signature with its inputs and with the state that the last reply held."""
    replies: list[Arrays] = [{}]
    for signature, inputs in requests:
        replies.append(run(signature, replies[-1] | inputs))
    return replies[1:]


def _serve(version: str, requests: Requests) -> list[Arrays]:
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        definitions = tf.compat.v1.saved_model.load(session, ["serve"], version).signature_def

        def run(signature: str, arrays: Arrays) -> Arrays:
            found = definitions[signature]
            feeds = {tensor.name: arrays[name] for name, tensor in found.inputs.items()}
            return session.run({name: each.name for name, each in found.outputs.items()}, feeds)

        return play(run, requests)


def _main(directories: list[str]) -> None:
    sys.modules["tfpolicies"] = None  # type: ignore[assignment]  # Importing it now fails.
    tf.config.set_visible_devices([], "GPU")  # The parent process may hold all of its memory.
    for directory in map(pathlib.Path, directories):
        result: list[Arrays] | str
        try:
            result = _serve(*pickle.loads((directory / JOB).read_bytes()))
        except (ImportError, RuntimeError, ValueError, tf.errors.OpError) as error:
            result = f"{type(error).__name__}: {error}"
        (directory / RESULT).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _main(sys.argv[1:])
