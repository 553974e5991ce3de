"""The interface of every policy, and the checks and tracing around its pure core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfpolicies import distributions, errors, seeds, tensors
from tfpolicies.arguments import Arguments, Call
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.distribution import map_rows, no_autograph
from tfpolicies.networks.model import SpecModel
from tfpolicies.networks.rows import Rows, Unpacked
from tfpolicies.specs import Nest
from tfpolicies.step import Step


class Policy(SpecModel):
    """A pure function from weights, observation, state and noise to a step.

    Every method takes NumPy arrays, lists or tensors with any number of leading batch
    axes, works inside `tf.function` and under XLA, and is differentiable. Called eagerly,
    it is traced once for all batch sizes.
    """

    # Which columns of the noise that `_step` takes are a Gaussian's or a flow's base noise.
    _base_noise: npt.NDArray[np.bool_]

    @property
    def info_spec(self) -> dict[str, Nest]:
        """The specs of `Step.info`."""
        return self._reader.spaces["info"].nest

    @no_autograph
    def act(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: Any = None,
        seed: seeds.Seed = None,
        temperature: Any = 1.0,
        deterministic: Any = False,
    ) -> Step:
        """Draws actions and scores them, in one pass.

        Args:
            observations: A nest like `observation_spec`, with any batch shape.
            state: The last step's `state`; `None` is the initial state.
            first: Booleans with the batch shape: the rows whose state is reset first.
            seed: `None` for fresh entropy; an int or `[2]` integers for the whole batch;
                `[..., 2]` integers to seed each row; or a NumPy `Generator` to draw from.
            temperature: Multiplies scales and divides logits. A positive scalar, one for
                each row, or a nest of these like the action.
            deterministic: Whether to take the greedy action; a bool, or one for each row.
        """
        return self._act(Step._fields, observations, state, first, seed, temperature, deterministic)

    @no_autograph
    def actions(self, observations: Nest, state: Nest = None, **options: Any) -> Nest:
        """`act(...).action`."""
        return self._act_for(("action",), observations, state, options).action

    @no_autograph
    def actions_and_log_probs(
        self, observations: Nest, state: Nest = None, **options: Any
    ) -> tuple[Nest, tf.Tensor]:
        """The action and the log-prob of `act(...)`."""
        return self._act_for(("action", "log_prob"), observations, state, options)[:2]

    @no_autograph
    def log_probs(
        self,
        observations: Nest,
        actions: Nest,
        state: Nest = None,
        *,
        first: Any = None,
        info: Nest = None,
        temperature: Any = 1.0,
    ) -> tf.Tensor:
        """Scores actions, each row as a step of its own; for sequences use `unroll`.

        With the `info` of the step that drew them the result is exact even for saturated
        actions. Without it, it is finite on the bounds.
        """
        call = self._reader.read(
            observations, action=actions, state=state, first=first, info=info,
            temperature=temperature,
        )  # fmt: skip

        def score(given: Unpacked) -> tf.Tensor:
            log_probs = self._forward(given.rows)[0].score(given.arguments["action"])
            return given.restore(given.spoil(log_probs))

        return self._run("log_probs", score, call)

    @no_autograph
    def distribution(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: Any = None,
        info: Nest = None,
        temperature: Any = 1.0,
    ) -> Distribution:
        """The distribution of the next action; given `info`, it scores that step exactly."""
        call = self._reader.read(
            observations, state=state, first=first, info=info, temperature=temperature
        )
        return self._run("distribution", lambda given: self._distribute(given)[0], call)

    @no_autograph
    def unroll(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: Any = None,
        info: Nest = None,
        temperature: Any = 1.0,
        valid: Any = None,
    ) -> tuple[Distribution, Nest]:
        """Runs along sequences `[B, T, ...]` from `state` `[B, ...]`, in one graph loop.

        Args:
            observations: A nest with batch shape `[B, T]`.
            state: The state before the first step; `None` is the initial state.
            first: Booleans `[B, T]`: the steps before which the state is reset.
            info: The steps' `info`, which makes the distribution score them exactly.
            temperature: As for `act`.
            valid: Booleans `[B, T]`. The other steps are padding: their observations are
                ignored and they leave the state alone.

        Returns:
            The distribution over `[B, T]`, and the state after the last valid step.
        """
        call = self._reader.read(
            observations, sequence=True, state=state, first=first, info=info,
            temperature=temperature, valid=valid,
        )  # fmt: skip
        return self._run("unroll", self._distribute, call)

    def diagnostics(
        self, observations: Nest, state: Nest = None, **options: Any
    ) -> dict[str, tf.Tensor]:
        """Means over the batch, such as `entropy`, `scale` and `saturation`.

        `saturation` is the chance that a dimension lands within 0.5% of its range from a
        bound. Takes the options of `distribution`.
        """
        statistics = self.distribution(observations, state, **options).diagnostics()
        return {name: tf.reduce_mean(values) for name, values in statistics.items()}

    def call(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A policy is not called like a Keras model: use its act, actions, log_probs or "
            "distribution method."
        )

    def get_config(self) -> dict[str, Any]:
        # A constructor's `trainable` cannot say that only some of the parts are frozen.
        config, flags = super().get_config(), [each.trainable for each in self._freezable()]
        return config if all(flags) else {**config, "trainable_parts": flags}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        flags = config.pop("trainable_parts", None)
        policy = super().from_config(config)
        if flags is not None:
            parts = policy._freezable()
            if len(flags) != len(parts):
                raise ValueError(f"trainable_parts: expected {len(parts)} flags, got {len(flags)}.")
            for part, flag in zip(parts, flags, strict=True):
                part._trainable = bool(flag)  # The public setter would also change its children.
        return policy

    def _freezable(self) -> list[Any]:
        """The layers and weights whose `trainable` decides what is learned."""
        layers = [layer for layer in self._flatten_layers() if layer.weights]
        return layers + [weight for layer in layers for weight in layer._trainable_variables]

    def _forward(self, rows: Rows) -> tuple[Distribution, Nest]:
        """The distribution over the rows, and the state after them. Draws nothing."""
        raise NotImplementedError

    def _step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        """The step for standard normal `noise` `[N, noise size]`; greedy for `None`."""
        distribution, state = self._forward(rows)
        draw = distribution.draw(noise)
        return Step(draw.value, draw.log_prob, state, record_info(draw.record))

    def _set_specs(
        self, observation: Nest, action: Nest, state: Nest, info: Nest, base_noise: np.ndarray
    ) -> None:
        """Ends a subclass's constructor."""
        self._base_noise = base_noise
        self._finish(Arguments(observation, action, state, info))

    def _act_for(
        self, fields: Sequence[str], observations: Nest, state: Nest, options: dict[str, Any]
    ) -> Step:
        """`act`, computing only `fields` unless a subclass has options of its own."""
        if options.keys() <= {"first", "seed", "temperature", "deterministic"}:
            return self._act(fields, observations, state, **options)
        return self.act(observations, state, **options)

    def _act(
        self,
        fields: Sequence[str],
        observations: Nest,
        state: Nest,
        first: Any = None,
        seed: seeds.Seed = None,
        temperature: Any = 1.0,
        deterministic: Any = False,
    ) -> Step:
        call, greedy = self._read_act(observations, state, first, seed, temperature, deterministic)

        def act(given: Unpacked) -> Step:
            step = self._checked_step(given, None if greedy else self._noise(given))
            spaces = self._reader.spaces
            parts: dict[str, Any] = dict.fromkeys(Step._fields, ())
            for name in fields:
                part = getattr(step, name)
                parts[name] = spaces[name].map(tensors.to_space, part) if name in spaces else part
            return given.restore(Step(**parts))

        return self._run((fields, greedy), act, call)

    def _read_act(
        self,
        observations: Nest,
        state: Nest,
        first: Any,
        seed: seeds.Seed,
        temperature: Any,
        deterministic: Any,
    ) -> tuple[Call, bool]:
        """The call, and whether all of it is greedy."""
        constant = isinstance(deterministic, (bool, np.bool_))
        greedy = constant and bool(deterministic)
        call = self._reader.read(
            observations, state=state, first=first, seed=None if greedy else seed,
            temperature=temperature, deterministic=None if constant else deterministic,
        )  # fmt: skip
        return call, greedy

    def _noise(self, given: Unpacked) -> tf.Tensor | None:
        size = len(self._base_noise)
        if not size:
            return None
        if "seed" in given.arguments:
            return seeds.normal(given.arguments["seed"], size)
        return seeds.fresh_normal([given.rows.size, size])

    def _checked_step(self, given: Unpacked, noise: tf.Tensor | None) -> Step:
        """`_step` for a whole call, still as rows in working dtypes."""
        step = self._step(given.rows, noise)
        if "deterministic" in given.arguments:
            greedy = self._step(given.rows, None)
            step = tensors.select(given.arguments["deterministic"], greedy, step)
        action, log_prob = tf.nest.map_structure(given.spoil, (step.action, step.log_prob))
        return step._replace(action=action, log_prob=log_prob)

    def _distribute(self, given: Unpacked) -> tuple[Distribution, Nest]:
        distribution, state = self._forward(given.rows)
        if errors.under_xla():
            distribution = map_rows(given.spoil, distribution)
        if len(given.batch_shape) != 1:
            distribution = distributions.reshape(distribution, given.batch_shape)
        return distribution, self._reader.spaces["state"].map(tensors.to_space, state)


def record_info(record: Nest) -> dict[str, Nest]:
    """The `info`, or its spec, that carries a distribution's record."""
    return {"unsquashed": record} if tf.nest.flatten(record) else {}


def require_policy(value: Any, name: str) -> None:
    """Refuses anything but a policy of ours."""
    if not isinstance(value, Policy):
        raise TypeError(f"{name}: expected a tfpolicies.Policy, got {type(value).__name__}.")
