"""Exports a policy as one `.tflite` file, for robots, phones and microcontrollers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tree

from tfpolicies._system import checks, files
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes import checking, lowering, saved_model
from tfpolicies.runtimes.calibration import Calibration
from tfpolicies.runtimes.frozen import FrozenStep
from tfpolicies.runtimes.interface import GREEDY, SAMPLE, Arrays
from tfpolicies.specs import Nest


def export_litert(
    policy: Policy,
    path: files.PathLike,
    *,
    batch_size: int = 1,
    signatures: Sequence[str] | None = None,
    quantize: Nest = None,
) -> dict[str, dict[str, float]] | None:
    """Writes the policy with built-in operations only, after comparing it with the live one.

    The file has signatures of `export`, for exactly `batch_size` rows. Floats are float32; integers
    other than uint8 and int32 are int64.

    LiteRT cannot refuse a bad row, which gets NaN in its floats. So that there is a float to
    look at, `serving_default` also returns `log_prob` if any action is discrete.

    Args:
        policy: The policy.
        path: The file.
        batch_size: The rows in each call.
        signatures: `"serving_default"`, `"sample"` or, by default, both. The first alone is also
            made to run in TensorFlow Lite Micro: it has int32 in place of int64, and its tensors
            are in order, the observation or the action first.
        quantize: A batch of typical observations, in order of time if the policy has a state. They
            calibrate int8 weights and arithmetic for all convolutions, and for the dense layers
            that do not read the observation itself. The file then has `serving_default` alone.

    Returns:
        With `quantize`, how far each action tensor moved on those observations: its `mean` and
        `max` distance or, if it is discrete, the share that `changed`. Otherwise `None`.

    Raises:
        ValueError: The policy uses an operation that LiteRT does not have built in, or a
            weight is NaN.
        ImportError: LiteRT or its converter is not installed.
    """
    step, batch_size = FrozenStep(policy), checks.integer(batch_size, "batch_size")
    names = _chosen(signatures, quantize is not None)
    if names == [GREEDY]:
        _require_int32(step)
    calibration = None if quantize is None else Calibration(step, quantize, batch_size)
    examples = {name: step.example(name, batch_size) for name in names}
    all_floats = all(spec.is_continuous for spec in step.interface.action.specs)

    def run(named: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        outputs = step(named)
        if all_floats and "seed" not in named:
            del outputs["log_prob"]
        return outputs

    def signature(example: Arrays) -> lowering.Signature:
        specs = [lowering.spec_of(array, name) for name, array in example.items()]
        return lambda *leaves: run(dict(zip(example, leaves, strict=True))), specs

    with saved_model.without_name_warnings():
        model = lowering.convert({name: signature(examples[name]) for name in names})
    # These need LiteRT's schema, which the conversion has shown to be installed.
    from tfpolicies.runtimes import flatbuffer, micro, quantization

    expected = {name: tree.map_structure(np.asarray, run(examples[name])) for name in names}
    order = list(examples[names[0]]), list(expected[names[0]])
    if names == [GREEDY]:
        model = micro.adapt(flatbuffer.Graph(model)).to_bytes(*order)
    interpreter, drift = lowering.interpreter_for(model), None
    for name in names:
        got = lowering.runner(interpreter, name)(examples[name])
        checking.require_close(got, expected[name], f"LiteRT's {name} differs from the policy")
    if calibration is not None:
        exact, model = model, quantization.to_int8(model, calibration).to_bytes(*order)
        drift = calibration.drift(exact, model)
    with files.atomic_path(path) as scratch:
        scratch.write_bytes(model)
    return drift


def _chosen(signatures: Sequence[str] | None, quantizes: bool) -> list[str]:
    offered = [GREEDY] if quantizes else [GREEDY, SAMPLE]
    if signatures is None:
        return offered
    if isinstance(signatures, str) or not signatures or not set(signatures) <= set(offered):
        because = " with quantize" if quantizes else ""
        raise ValueError(
            f"signatures: expected a list from {offered}{because}, got {signatures!r}."
        )
    return [name for name in offered if name in signatures]


def _require_int32(step: FrozenStep) -> None:
    limits = np.iinfo(np.int32)
    for part in (step.in_spaces.observation, step.in_spaces.action, step.in_spaces.state):
        for name, spec in part.tensor_specs.items():
            # A held latent's spec has no bounds, but its values are the encoder's few choices.
            if spec.is_continuous or (name.startswith("state/") and "latent" in name.split("/")):
                continue
            if int(spec.low.min()) < limits.min or int(spec.high.max()) > limits.max:
                raise ValueError(
                    f"{name}: the greedy signature alone has int32 integers, which cannot hold "
                    f"{spec}. Give the space narrower bounds, or write both signatures."
                )
