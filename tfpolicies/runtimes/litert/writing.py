"""Exports a policy as one `.tflite` file, for robots, phones and microcontrollers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfpolicies._system import checks, files
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes.interface import GREEDY, SAMPLE, Interface
from tfpolicies.runtimes.litert import converter
from tfpolicies.runtimes.step import NamedStep
from tfpolicies.runtimes.verify import verify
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
    step, batch_size = NamedStep(policy, for_server=False), checks.integer(batch_size, "batch_size")
    interface, names, drift = step.interface, _chosen(signatures, quantize is not None), None
    greedy = interface.signatures[GREEDY]
    if not all(spec.is_continuous for spec in interface.action.specs):
        greedy.outputs["log_prob"] = interface.signatures[SAMPLE].outputs["log_prob"]
    if names == [GREEDY]:
        _require_int32(interface)
    model = converter.convert([step.trace(name, batch_size) for name in names])
    # These need LiteRT's schema, which the conversion has shown to be installed.
    from tfpolicies.runtimes.litert import flatbuffer, micro, quantization

    if names == [GREEDY]:
        model = micro.adapt(flatbuffer.Graph(model)).to_bytes(greedy)
    run = converter.runtime(converter.interpreter_for(model))
    verify(step, run, names, interface.example(batch_size), "LiteRT")
    if quantize is not None:
        calibration = quantization.Calibration(step, quantize, batch_size)
        exact, model = model, quantization.to_int8(model, calibration).to_bytes(greedy)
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


def _require_int32(interface: Interface) -> None:
    limits = np.iinfo(np.int32)
    for part in (interface.observation, interface.action, interface.state):
        for name, spec in part.tensor_specs.items():
            # A held latent's spec has no bounds, but its values are the encoder's few choices.
            if spec.is_continuous or (name.startswith("state/") and "latent" in name.split("/")):
                continue
            if int(spec.low.min()) < limits.min or int(spec.high.max()) > limits.max:
                raise ValueError(
                    f"{name}: the greedy signature alone has int32 integers, which cannot hold "
                    f"{spec}. Give the space narrower bounds, or write both signatures."
                )
