"""Writes TF-Agents trajectories into a `ReplayPool`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tree
from tf_agents.trajectories import StepType, Trajectory

from tfpolicies._core.calls import no_autograph
from tfpolicies._core.layout import Layout
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Array, Nest, Spec, TensorLike, from_space


def replay_fields(trajectory_spec: Trajectory) -> dict[str, Nest]:
    """The fields of a `ReplayPool` for a policy's or an agent's `collect_data_spec`.

    They are `observation`, `action`, `reward`, `next_observation`, `terminated` and
    `truncated`; and `log_prob` and `info` if the policy emits them.
    """
    _require_trajectory(trajectory_spec, "trajectory_spec")
    observation = from_space(trajectory_spec.observation, "observation")
    fields = {
        "observation": observation,
        "action": from_space(trajectory_spec.action, "action"),
        "reward": from_space(trajectory_spec.reward, "reward"),
        "next_observation": observation,
        "terminated": Spec((), bool),
        "truncated": Spec((), bool),
    }
    log_probs, info = _split_info(trajectory_spec.policy_info)
    if log_probs:
        fields["log_prob"] = Spec()
    if tree.flatten(info):
        fields["info"] = from_space(info, "info")
    return fields


class ReplayObserver:
    """An observer for any driver, in a graph too, that adds transitions to a pool.

    It takes one step of one environment, one step of each of a batch `[B]`, or consecutive
    steps `[B, T]`. A trajectory has no next observation, so each step is written when the
    following one arrives. The steps between episodes give no rows.

    Args:
        pool: Its fields are those of `replay_fields`, or some of them.
    """

    def __init__(self, pool: ReplayPool) -> None:
        if not isinstance(pool, ReplayPool) or not isinstance(pool.fields, dict):
            raise TypeError(f"pool: expected a ReplayPool with a dict of fields, got {pool!r}.")
        self._pool, self._fields = pool, Layout(pool.fields, "rows")
        self._waiting: Trajectory | None = None

    @no_autograph
    def __call__(self, trajectory: Trajectory) -> np.bool_ | tf.Tensor:
        _require_trajectory(trajectory, "trajectory")

        def write(*leaves: TensorLike) -> np.bool_:
            self._write(tree.unflatten_as(trajectory, list(map(np.array, leaves))))
            return np.True_

        if tf.executing_eagerly():
            return write(*tree.flatten(trajectory))
        return tf.numpy_function(write, tree.flatten(trajectory), tf.bool)

    def _write(self, steps: Trajectory) -> None:
        shape = steps.step_type.shape
        if len(shape) > 2:
            raise ValueError(f"trajectory: expected batch shape (), (B,) or (B, T), got {shape}.")
        padded = (*shape, 1, 1)[:2]
        steps = tree.map_structure(lambda x: x.reshape(padded + x.shape[len(shape) :]), steps)
        if self._waiting is not None and len(self._waiting.step_type) != padded[0]:
            raise ValueError(
                f"trajectory: expected {len(self._waiting.step_type)} environments, as before, "
                f"got {padded[0]}."
            )
        for time in range(padded[1]):
            now = tree.map_structure(lambda leaf, time=time: leaf[:, time], steps)
            if self._waiting is not None:
                self._add(self._waiting, now)
            self._waiting = now

    def _add(self, before: Trajectory, now: Trajectory) -> None:
        terminated = before.discount == 0
        last = before.next_step_type == StepType.LAST
        # A reset from outside loses the next observation, which only a final step can spare.
        follows = before.next_step_type == now.step_type
        acted = before.step_type != StepType.LAST
        kept = np.flatnonzero(acted & (follows | terminated))

        def successor(old: Array, new: Array) -> Array:
            return np.where(follows.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        log_probs, info = _split_info(before.policy_info)
        offered = {
            "observation": before.observation,
            "action": before.action,
            "reward": before.reward,
            "next_observation": tree.map_structure(successor, before.observation, now.observation),
            "terminated": terminated,
            "truncated": last & ~terminated,
            "info": info,
            **({"log_prob": sum(log_probs)} if log_probs else {}),
        }
        rows = self._fields.flatten({k: v for k, v in offered.items() if k in self._fields.nest})
        if len(kept):
            rows = self._fields.unflatten(leaf[kept] for leaf in rows)
            self._pool.add_samples(rows, (last | terminated)[kept], kept)
        if np.any(acted & ~follows & ~terminated):
            self._pool.end_episodes()


def _split_info(info: Nest) -> tuple[list[Nest], Nest]:
    """The leaves of `log_probability`, and the rest of a policy info."""
    info = info._asdict() if hasattr(info, "_asdict") else info
    if not isinstance(info, Mapping):
        return [], info
    rest = {key: info[key] for key in info if key != "log_probability"}
    return tree.flatten(info.get("log_probability", ())), rest


def _require_trajectory(value: object, name: str) -> None:
    if not isinstance(value, Trajectory):
        raise TypeError(f"{name}: expected a TF-Agents Trajectory, got {type(value).__name__}.")
