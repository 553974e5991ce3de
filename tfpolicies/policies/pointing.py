"""Gives a pointer head the entities that it chooses among."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfpolicies import heads
from tfpolicies._core.layout import path_name
from tfpolicies.heads.pointer import choice_count
from tfpolicies.networks.sets import Entities
from tfpolicies.specs import Path, Spec


def find_set(
    head: heads.Pointer, spec: Spec, name: str, shapes: Mapping[Path, tuple[int, int]]
) -> Path:
    """The path of the set that the head points at, among sets of these `(slots, width)`."""
    found = [path for path in shapes if head.entities in (None, path, path_name(path), *path[-1:])]
    if len(found) != 1:
        sets = list(map(path_name, shapes))
        raise ValueError(
            f"{name}: expected Pointer(entities={head.entities!r}) to name one branch whose "
            f"preprocessor is a networks.SetEncoder; the policy has {sets or 'none'}. One that is "
            "inside another layer, or has a `call` of its own, does not count."
        )
    slots = shapes[found[0]][0]
    if spec.is_continuous or spec.size != 1 or choice_count(spec) < slots:
        raise ValueError(
            f"{name}: expected a Discrete with a choice for each of the {slots} slots of "
            f"{path_name(found[0])!r}, got {spec}."
        )
    return found[0]


def candidates(entities: Entities, spec: Spec) -> tuple[tf.Tensor, tf.Tensor]:
    """What each of the action's `K` choices stands for, `[N, K, D]`, and their mask `[N, *S, K]`.

    A choice beyond the set's slots is always valid, and is marked by a column of its own.
    """
    embeddings, valid = entities
    count, (slots, width) = choice_count(spec), embeddings.shape[1:]
    if extra := count - slots:
        marks = np.zeros((count, width + extra), np.float32)
        marks[slots:, width:] = np.eye(extra)
        embeddings = tf.pad(embeddings, [[0, 0], [0, extra], [0, extra]]) + marks
        valid = tf.pad(tf.cast(valid, tf.float32), [[0, 0], [0, extra]], constant_values=1) > 0
    return embeddings, tf.reshape(valid, [-1, *spec.shape, count])
