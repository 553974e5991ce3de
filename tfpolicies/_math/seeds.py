"""Seeds, and the standard normal noise that they stand for.

TensorFlow's stateless samplers give different numbers with and without XLA, and
LiteRT has none. Integer arithmetic agrees everywhere, so noise comes from
Threefry-2x32-20 (Salmon et al., 2011), keyed by each row's own seed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tree

from tfpolicies._system import compat
from tfpolicies.specs import Seed

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
# The golden ratio in 64 and 32 bits, as signed integers: odd steps that spread well.
_ROW_STEP = 0x9E3779B97F4A7C15 - 2**64
_COUNTER_STEP = 0x9E3779B9 - 2**32


def row_seeds(seed: Seed, batch_shape: Sequence[int]) -> npt.NDArray[np.int64]:
    """Expands `seed` to one seed for each row, int64 `[*batch_shape, 2]`.

    An int `s` means the pair `(s, 0)`, and a pair `(a, b)` gives row `i` the seed
    `(a, b + i * _ROW_STEP)`. Seeds given for each row are kept, so a row's noise need not
    depend on its place in a batch. `None` or a generator gives random seeds.
    """
    shape = (*batch_shape, 2)
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed).integers(-(2**63), 2**63, shape, np.int64)
    array = _as_array(seed, shape)
    if array.ndim > 1:
        return array
    rows = np.zeros((math.prod(batch_shape), 2), np.int64)
    rows[:, 1] = np.arange(len(rows)) * _ROW_STEP
    return (rows + (array if array.ndim else np.append(array, 0))).reshape(shape)


def row_seed_tensor(
    seed: Seed, batch_shape: tf.Tensor, known_shape: Sequence[int | None]
) -> tf.Tensor:
    """`row_seeds` in a graph, where only `known_shape` is known of `batch_shape`."""
    if isinstance(seed, np.random.Generator):
        if not tf.executing_eagerly():
            raise TypeError("seed: a NumPy Generator would freeze in a graph; pass a tensor.")
        seed = row_seeds(seed, batch_shape)
    if not any(tf.is_tensor(each) for each in tree.flatten(seed)):
        seed = _as_array(seed, (*known_shape, 2))
    given = tf.convert_to_tensor(seed)
    _check(given.dtype.is_integer, given.dtype.name, tuple(given.shape), (*known_shape, 2))
    given = tf.cast(given, tf.int64)
    if given.shape.rank > 1:
        return given
    pair = given if given.shape.rank else tf.stack([given, 0])
    rows = tf.range(tf.reduce_prod(tf.cast(batch_shape, tf.int64)))
    return pair + tf.reshape(rows, batch_shape)[..., None] * tf.constant([0, _ROW_STEP], tf.int64)


def normal(seeds: tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    """Standard normal float32 noise `[N, count]` from int64 row seeds `[N, 2]`, by Box-Muller."""
    words = tf.unstack(tf.reshape(tf.bitcast(seeds, tf.int32), [-1, 4, 1]), axis=1)
    # The low words are the key; the high words choose where the counter starts.
    counter = (words[1] * _COUNTER_STEP + tf.range((count + 1) // 2), words[3])
    radius_bits, angle_bits = threefry((words[0], words[2]), counter)
    radius = tf.sqrt(-2.0 * tf.math.log(_uniform(radius_bits)))
    angle = (2.0 * math.pi) * (_uniform(angle_bits) - 0.5)
    return tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], axis=1)[:, :count]


def fresh_normal(shape: Sequence[int | tf.Tensor] | tf.Tensor) -> tf.Tensor:
    """Standard normal float32 noise that no global seed can make repeat.

    The exception is `enable_op_determinism`, which asks for just that.
    """
    shape = tf.cast(shape, tf.int32)
    if not compat.is_op_determinism_enabled():
        # The raw op with its default seeds asks the operating system for entropy.
        return tf.raw_ops.RandomStandardNormal(shape=shape, dtype=tf.float32)
    if tf.executing_eagerly():
        return tf.random.normal(shape)
    with tf.init_scope():  # By default, the first random op of every graph has the same seed.
        seed = int(tf.random.uniform([], maxval=2**31 - 1, dtype=tf.int32))
    return tf.random.normal(shape, seed=seed)


def threefry(
    key: tuple[tf.Tensor, tf.Tensor], counter: tuple[tf.Tensor, tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Threefry-2x32-20 on int32 words, using only operations that LiteRT has."""
    xor = tf.bitwise.bitwise_xor
    schedule = (*key, xor(xor(*key), _KEY_PARITY))
    left, right = counter[0] + key[0], counter[1] + key[1]
    for index in range(20):
        bits = _ROTATIONS[index % 8]
        left += right
        right = xor(right * (1 << bits) + _shift_right(right, 32 - bits), left)
        if index % 4 == 3:
            injection = index // 4 + 1
            left += schedule[injection % 3]
            right += schedule[(injection + 1) % 3] + injection
    return left, right


def _shift_right(words: tf.Tensor, bits: int) -> tf.Tensor:
    unsigned = tf.bitwise.right_shift(tf.bitcast(words, tf.uint32), tf.constant(bits, tf.uint32))
    return tf.bitcast(unsigned, tf.int32)


def _uniform(words: tf.Tensor) -> tf.Tensor:
    """Strictly inside (0, 1), and exact in float32."""
    return (tf.cast(_shift_right(words, 9), tf.float32) + 0.5) * 2.0**-23


def _as_array(seed: Seed, per_row: tuple[int | None, ...]) -> npt.NDArray[np.int64]:
    array = np.asarray(seed)
    _check(array.dtype.kind in "iu", array.dtype, array.shape, per_row)
    return array.astype(np.int64)


def _check(
    is_integer: bool, dtype: object, shape: tuple[int | None, ...], per_row: tuple[int | None, ...]
) -> None:
    if not is_integer:
        raise TypeError(f"seed: expected integers of at most 64 bits, got {dtype}.")
    if shape not in ((), (2,), per_row) and not tf.TensorShape(shape).is_compatible_with(per_row):
        raise ValueError(
            f"seed: expected an int, shape (2,) or one pair a row, {per_row}; got shape {shape}."
        )
