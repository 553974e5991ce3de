"""Plays episodes through exports as TF Serving would. As a script, it has only TensorFlow."""

import json
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

Arrays = dict[str, Any]


def play(
    call: Callable[[str, Arrays], Arrays], signatures: list[str], requests: list[Arrays]
) -> list[Arrays]:
    """Calls each signature with its request and with the state that the last reply held."""
    replies: list[Arrays] = [{}]
    for signature, request in zip(signatures, requests, strict=True):
        replies.append(call(signature, {**replies[-1], **request}))
    return replies[1:]


def write_steps(path: pathlib.Path, steps: list[Arrays]) -> None:
    """Stores one dict of arrays for each step."""
    flat = {f"{time}:{name}": step[name] for time, step in enumerate(steps) for name in step}
    np.savez(path, **flat)


def read_steps(path: pathlib.Path) -> list[Arrays]:
    """Reverses `write_steps`."""
    steps: dict[str, Arrays] = {}
    with np.load(path) as flat:
        for key in flat:
            time, _, name = key.partition(":")
            steps.setdefault(time, {})[name] = flat[key]
    return list(steps.values())


def _serve(directory: pathlib.Path) -> None:
    version, signatures = json.loads((directory / "job.json").read_text())
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        definitions = tf.compat.v1.saved_model.load(session, ["serve"], version).signature_def

        def call(signature: str, arrays: Arrays) -> Arrays:
            found = definitions[signature]
            feeds = {tensor.name: arrays[name] for name, tensor in found.inputs.items()}
            return session.run({name: each.name for name, each in found.outputs.items()}, feeds)

        replies = play(call, signatures, read_steps(directory / "requests.npz"))
    write_steps(directory / "replies.npz", replies)


def _main(directories: list[str]) -> None:
    sys.modules["tfpolicies"] = None  # type: ignore[assignment]  # Importing it now fails.
    for directory in map(pathlib.Path, directories):
        try:
            _serve(directory)
        except (ImportError, RuntimeError, ValueError, tf.errors.OpError) as error:
            (directory / "error.txt").write_text(f"{type(error).__name__}: {error}", "utf-8")


if __name__ == "__main__":
    _main(sys.argv[1:])
