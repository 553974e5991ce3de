"""A policy that plans several actions at once."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tree

from tfpolicies import distributions, heads
from tfpolicies._core.layers import register
from tfpolicies._core.rows import Rows
from tfpolicies._system import checks, compat
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.distribution import flatten_event
from tfpolicies.policies import time_axis
from tfpolicies.policies.latent import hold_for
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.policies.wrapper import PolicyWrapper
from tfpolicies.specs import Nest, Spec
from tfpolicies.step import Step


@register
class ChunkedPolicy(PolicyWrapper):
    """Draws a chunk of actions in one pass, and plays them one at a time.

    The queue is in the state, so every runtime and export keeps it, and `first` empties it. The
    wrapped policy still runs at every step, so its memory misses no observation.

    The chunk is a held latent: `log_prob` is that of the whole chunk on the step that draws it,
    and 0 on the others. `info` holds the `chunk` that the step proposed, whether it was `drawn`,
    that is, taken, and the action that the step `played`.

    Args:
        policy: A policy that acts `[horizon, ...]`, with no masks, bounds_key or latent.
        play: How many actions of a chunk are played before the next is drawn. Default: all.
        **kwargs: For `keras.Layer`.

    Attributes:
        horizon: The length of a chunk.
    """

    def __init__(self, policy: Policy, play: int | None = None, **kwargs: Any) -> None:
        _require_plain(policy)
        layout = policy.caller.spaces["action"]
        horizon = max((spec.shape[0] for spec in layout.specs if spec.shape), default=0)
        if not horizon:
            raise ValueError(f"policy: expected it to act [horizon, ...], got {layout.nest}.")
        play = horizon if play is None else checks.integer(play, "play")
        if play > horizon:
            raise ValueError(f"play: expected at most the policy's {horizon} actions, got {play}.")
        named = zip(layout.specs, layout.names, strict=True)
        action = layout.unflatten(time_axis.one_step(spec, horizon, name) for spec, name in named)
        queue = layout.map(lambda _, spec: time_axis.remembered(spec, play), action)
        super().__init__(
            policy,
            state_space={"queue": queue, "steps_left": Spec((), "int32")},
            info_space={"chunk": layout.nest, "drawn": Spec((), bool), "played": action},
            **kwargs,
        )
        self.horizon, self.play = horizon, play
        self.set_specs(
            self.observation_spec, action, self.state_spec,
            info_space=self.info_spec, base_noise=self.base_noise,
        )  # fmt: skip

    @property
    def needs_info(self) -> bool:
        return self.noise_size > 0

    def pure_step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        step = super().pure_step(rows, noise)
        action, drawn, own = self._play(rows, step.action)
        info = {**step.info, "chunk": step.action, "drawn": drawn, "played": action}
        return Step(action, tf.where(drawn, step.log_prob, 0.0), {**step.state, **own}, info)

    def pure_distribution(self, rows: Rows) -> tuple[Distribution, Nest]:
        chunks, state = super().pure_distribution(rows)
        if rows.info:  # A stored chunk is data: no gradient may flow back through it.
            stored = [rows.info[name] for name in ("chunk", "drawn", "played")]
            chunk, drawn, action = tree.map_structure(tf.stop_gradient, stored)
            *_, own = self._play(rows, chunk)
        else:
            chunk = chunks.draw(None).value
            action, drawn, own = self._play(rows, chunk)
        points = self.caller.spaces["action"].map(
            lambda spec, leaf: distributions.Deterministic(flatten_event(leaf, spec), spec=spec),
            action,
        )
        played = points if isinstance(points, Distribution) else distributions.Joint(points)
        distribution = distributions.WithLatent(
            played, chunks, None, chunk, drawn, is_guess=self.needs_info and not rows.info
        )
        return distribution, {**state, **own}

    def _has_latent(self) -> bool:
        return True

    def _play(self, rows: Rows, chunk: Nest) -> tuple[Nest, tf.Tensor, Nest]:
        """Each row's action, whether it begins this chunk, and the own part of the next state."""

        def advance(queue: tf.Tensor) -> tf.Tensor:
            return tf.concat([queue, queue[:, :1]], axis=1)[:, 1:]

        offered = tree.map_structure(lambda leaf: leaf[:, : self.play], chunk)
        (queue, drawn), own = hold_for(self.play, rows, offered, "queue", advance)
        return tree.map_structure(lambda leaf: leaf[:, 0], queue), drawn, own


def _require_plain(policy: Policy) -> None:
    require_policy(policy, "policy")
    # A ranking with more items than its set has slots obeys `valid`, but lists no mask.
    rankings = [each for each in compat.all_layers(policy) if isinstance(each, heads.Ranking)]
    if policy.mask_paths or policy.bounds_paths or any(each.entity_size for each in rankings):
        raise ValueError(
            "policy: a chunk's later actions would outlive its masks, its bounds and the entities "
            "that it chooses among, so it can have none of them."
        )
    if policy.traits().has_latent:
        raise ValueError(
            "policy: it draws a latent or a chunk of its own, which would not count between two "
            "chunks. Make the ChunkedPolicy the decoder of a LatentPolicy instead."
        )
