"""Makes a signature mark a bad row, where it would fail the whole batch."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfpolicies._core import errors, tensors
from tfpolicies.runtimes import probes
from tfpolicies.runtimes.interface import VALID, Interface
from tfpolicies.runtimes.rules import Mask
from tfpolicies.specs import Spec

Tensors = dict[str, tf.Tensor]


def marked(
    body: Callable[[Tensors], Tensors], interface: Interface
) -> Callable[[Tensors], Tensors]:
    """`body` with the output `valid`. Where that is false, floats are NaN and the state stays."""
    specs, example = interface.observation.tensor_specs, probes.inputs(interface, 1)

    def signature(inputs: Tensors) -> Tensors:
        checks = [([name], _fits(inputs[name], specs[name])) for name in interface.rules.values]
        checks += [(mask.tensors, _allows(inputs, mask)) for mask in interface.rules.masks]
        valid = tf.ones(tf.shape(next(iter(inputs.values())))[:1], tf.bool)
        mended = dict(inputs)
        for names, passes in checks:
            valid &= passes
            for name in names:  # Only the bad leaves, so that a good mask still holds.
                mended[name] = tensors.select(passes, mended[name], tf.constant(example[name]))
        for name, spec in interface.state.tensor_specs.items():
            if spec.is_continuous:
                passes = _fits(inputs[name], spec) | inputs["first"]
                valid &= passes
                mended[name] = tensors.reset(~passes, inputs[name])
        with errors.collecting_rows() as conditions:
            outputs = body(mended)
        for passes in conditions:
            valid &= passes
        for name, output in outputs.items():
            if name in interface.state.rows:
                before = tensors.reset(inputs["first"], inputs[name])
                outputs[name] = tensors.select(valid, output, before)
            elif output.dtype.is_floating:
                outputs[name] = tensors.select(valid, output, tf.constant(np.nan, output.dtype))
        return {**outputs, VALID: valid}

    return signature


def _fits(rows: tf.Tensor, spec: Spec) -> tf.Tensor:
    if spec.is_continuous:
        passes = tf.math.is_finite(rows)
    else:
        rows = tf.cast(rows, tf.int64)
        passes = (rows >= spec.low.astype(np.int64)) & (rows <= spec.high.astype(np.int64))
    return tf.reduce_all(tf.reshape(passes, [-1, spec.size]), 1)


def _allows(inputs: Tensors, mask: Mask) -> tf.Tensor:
    parts = [
        tf.reshape(tf.cast(inputs[name], tf.float32), [-1, inputs[name].shape[1:].num_elements()])
        for name in mask.tensors
    ]
    allowed = tf.cast(tf.not_equal(tf.concat(parts, 1), 0.0), tf.int32)
    before = tf.cumsum(tf.pad(allowed, [[0, 0], [1, 0]]), 1)
    starts, stops = (tf.gather(before, places, axis=1) for places in (mask.starts, mask.stops))
    return tf.reduce_all(stops > starts, 1)
