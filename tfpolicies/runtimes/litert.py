"""Exports a policy as one `.tflite` file, for robots and phones."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

from tfpolicies._core import models, tensors
from tfpolicies._core.arguments import Arguments, Call
from tfpolicies._system import checks, files
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.runtimes import checking, lowering, probes, refusals, saved_model
from tfpolicies.runtimes.interface import GREEDY, PARTS, SAMPLE, Arrays, Interface
from tfpolicies.specs import Spec
from tfpolicies.step import Step


def export_litert(policy: Policy, path: files.PathLike, *, batch_size: int = 1) -> None:
    """Writes the policy with built-in operations only, after comparing it with the live one.

    The file has the `serving_default` and `sample` signatures of `export`, for exactly
    `batch_size` rows. Floats are float32; integers other than uint8 and int32 are int64.

    LiteRT cannot refuse a bad row, which gets NaN in its floats. So that there is a float to
    look at, `serving_default` also returns `log_prob` if any action is discrete.

    Raises:
        ValueError: The policy uses an operation that LiteRT does not have built in, or a
            weight is NaN.
        ImportError: LiteRT or its converter is not installed.
    """
    require_policy(policy, "policy")
    batch_size = checks.integer(batch_size, "batch_size")
    arguments = models.arguments(policy)
    interface = Interface(*(arguments.working[part].nest for part in PARTS))
    in_spaces = Interface(*(getattr(policy, f"{part}_spec") for part in PARTS))
    in_spaces.rules.bounds.update(refusals.find_bounds(policy, in_spaces))
    rows = interface.signatures[SAMPLE].inputs
    probe = probes.inputs(in_spaces, batch_size)
    probe = {name: probe[name].astype(row.dtype) for name, row in rows.items()}
    inputs = {name: probes.select(probe, interface, name) for name in (GREEDY, SAMPLE)}
    weights = [_checked_value(weight) for weight in lowering.float_weights(policy)]

    def run(named: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        greedy = "seed" not in named
        step = lowering.step_with_weights(
            policy, weights, _call(arguments, interface, named), greedy
        )
        return _named(interface, step, greedy)

    def signature(example: Arrays) -> lowering.Signature:
        specs = [lowering.spec_of(array, name) for name, array in example.items()]
        return lambda *leaves: run(dict(zip(example, leaves, strict=True))), specs

    with saved_model.without_name_warnings():
        model, interpreter = lowering.convert({name: signature(inputs[name]) for name in inputs})
    for name, example in inputs.items():
        expected = {key: np.asarray(value) for key, value in run(example).items()}
        got = interpreter.get_signature_runner(name)(**example)
        checking.require_close(got, expected, f"LiteRT's {name} differs from the policy")
    with files.atomic_path(path) as scratch:
        scratch.write_bytes(model)


def _checked_value(weight: keras.Variable) -> np.ndarray:
    value = weight.numpy()
    if np.isnan(value).any():
        raise ValueError(f"The policy's weight {weight.path} holds NaN; it has diverged.")
    return value


def _call(arguments: Arguments, interface: Interface, named: dict[str, tf.Tensor]) -> Call:
    size = next(iter(named.values())).shape[0]

    def fill(spec: Spec, leaf: tf.Tensor | None) -> tf.Tensor:
        return np.zeros((size, *spec.shape), tensors.working_dtype(spec)) if leaf is None else leaf

    return arguments.read(
        interface.observation.gather(named, fill),
        state=interface.state.gather(named, fill),
        first=named.get("first"),
        seed=named.get("seed"),
    )


def _named(interface: Interface, step: Step, greedy: bool) -> dict[str, tf.Tensor]:
    all_floats = all(spec.is_continuous for spec in interface.action.specs)
    outputs = {} if greedy and all_floats else {"log_prob": step.log_prob}
    for name in ("action", "state") if greedy else ("action", "state", "info"):
        part = getattr(interface, name)
        outputs.update(part.by_name(part.flatten(getattr(step, name))))
    return outputs
