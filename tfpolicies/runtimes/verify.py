"""Compares an export of any format with the live policy, before it is published."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf

from tfpolicies.runtimes.interface import (
    GREEDY,
    LOG_PROB,
    PROBABILITIES,
    RESCORE,
    SAMPLE,
    TEMPERED,
    Arrays,
    Interface,
    Runtime,
)
from tfpolicies.runtimes.step import NamedStep

BATCH_SIZE = 5

# So `rescore` gets a sampled step, and `log_prob` a greedy action, which every policy can score.
_ORDER = (SAMPLE, RESCORE, GREEDY, LOG_PROB, PROBABILITIES, TEMPERED)


def verify(
    step: NamedStep, run: Runtime, signatures: Collection[str], arrays: Arrays, subject: str
) -> None:
    """Raises `ValueError` unless the export gives what the policy does, starting from `arrays`.

    The policy runs on the CPU, as the export does: a GPU may round its products to three digits.
    """
    with tf.device("CPU"):
        for signature, inputs, outputs in play(run, step.interface, signatures, arrays):
            live = functools.partial(step, signature)
            problem = f"{subject}'s {signature} differs from the policy"
            try:
                require_close(outputs, live(inputs), problem)
            except (ValueError, tf.errors.OpError):
                # Op by op is quicker, but may round low precision otherwise. So a graph decides.
                require_close(outputs, tf.function(live, autograph=False)(inputs), problem)


def play(
    run: Runtime, interface: Interface, signatures: Collection[str], arrays: Arrays
) -> Iterator[tuple[str, Arrays, Arrays]]:
    """Yields each call's signature, inputs and outputs, from a fresh state and then a used one.

    The signatures that score are given what those before them chose.
    """
    for _ in range(2 if interface.has_state else 1):
        known, replies = dict(arrays), []
        for signature in (each for each in _ORDER if each in signatures):
            inputs = interface.inputs_of(signature, known)
            replies.append(outputs := run(signature, inputs))
            yield signature, inputs, outputs
            known |= {name: outputs[name] for name in outputs.keys() - interface.state.rows}
        arrays = arrays | replies[0] | {"first": np.arange(len(arrays["first"])) == 1}


def require_close(actual: Arrays, expected: Arrays, problem: str) -> None:
    """Raises unless each actual array is as expected, within the rounding of another runtime."""
    for name, got in actual.items():
        wanted = np.asarray(expected[name])
        if got.shape != wanted.shape:
            raise ValueError(f"{problem}: {name} has shape {got.shape}, not {wanted.shape}.")
        # Wide enough for one step of float16.
        same = np.isclose(got, wanted, 2e-3, 1e-3) if got.dtype.kind == "f" else got == wanted
        if not same.all():
            raise ValueError(f"{problem}: {name} has {got[~same][0]}, not {wanted[~same][0]}.")
