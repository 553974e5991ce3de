"""The interface of every policy, and the checks and tracing around its pure core."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tree

from tfpolicies import distributions
from tfpolicies._core import calls, models, training
from tfpolicies._core.calls import Unpacked, no_autograph
from tfpolicies._core.rows import Rows, example_rows
from tfpolicies._system import compat, migrations
from tfpolicies.distributions import Distribution, type_spec
from tfpolicies.distributions.adapter import adapt_parts
from tfpolicies.distributions.distribution import map_rows
from tfpolicies.distributions.latent import NEEDS_INFO
from tfpolicies.policies.summary import Network, table
from tfpolicies.specs import Nest, Path, Seed, Space, TensorLike
from tfpolicies.step import Step
from tfpolicies.values.critics import DiscreteActionValues

# The methods that the runtimes and the learners go around, and what to override in their place.
_FINAL = {
    **dict.fromkeys(("act", "actions", "actions_and_log_probs"), "pure_step"),
    **dict.fromkeys(("log_probs", "distribution", "unroll"), "pure_distribution"),
    "initial_state": "forward or pure_step, where the state starts as zeros,",
}


@dataclasses.dataclass(frozen=True)
class Traits:
    """What learners, exports and estimates ask of a policy. Training changes none of it.

    Attributes:
        example_rows: One valid row in the initial state, in which every mask allows everything.
        example: The distribution for that row. Read its kind and its shapes, not its numbers.
        has_latent: Whether it acts through a latent, or a chunk, that its `info` holds.
        network: Its layers, for a summary.
    """

    example_rows: Rows
    example: Distribution
    has_latent: bool
    network: Network

    def require_density(self) -> None:
        """Refuses a policy that has a point mass among its actions."""
        if any(leaf.spec.size and not leaf.noise_size for leaf in self.example.leaves()):
            raise ValueError(
                "it takes the log-probs of random actions, and a Deterministic head has none; use "
                "a stochastic head."
            )


class Policy(models.Model):
    """A pure function from weights, observation, state and noise to a step.

    `pure_step` is that function, and every runtime traces it. `act` and the other methods put
    checks around it. They take NumPy arrays, lists or tensors with any number of leading batch
    axes, work inside `tf.function` and under XLA, and are differentiable. Called eagerly, each
    is traced once for all batch sizes.

    To write a policy, make its layers in the constructor, end that with `set_specs`, and
    implement `forward`. The constructor's arguments are saved for you. To change what another
    policy does, subclass `PolicyWrapper`. Overriding `act`, or any other method that only puts
    checks around the pure ones, raises `TypeError`.
    """

    _base_noise: npt.NDArray[np.bool_]
    _traits: Traits | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _refuse_own_methods(cls)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FINAL:
            raise _skipped(type(self), name)
        super().__setattr__(name, value)

    def set_specs(
        self,
        observation_space: Space,
        action_space: Space,
        state_space: Space = (),
        *,
        info_space: Mapping[str, Space] | None = None,
        base_noise: npt.ArrayLike = (),
    ) -> None:
        """Declares what the policy takes and gives. A subclass's constructor ends with this.

        It calls `forward` on one example row, which builds the layers and shows how much noise
        a step takes. A policy that overrides the two pure methods in place of `forward` states
        that itself, with the last two arguments.

        Args:
            observation_space: A Gymnasium or `gym` space, or a nest of specs.
            action_space: Likewise.
            state_space: The specs of the state, which starts as zeros.
            info_space: The specs of `Step.info`. If given, `forward` is not called.
            base_noise: With `info_space`, the `base_noise` property: a flag for each column.
        """
        _refuse_own_methods(type(self))  # A decorator may have added some since the definition.
        spaces = observation_space, action_space, state_space
        if info_space is None:
            # `forward` may read the specs.
            self.set_layouts(*spaces, {}, self.bounds_paths)
            example, _ = self.pure_distribution(self._example_rows())
            if example.spec != self.action_spec:
                raise ValueError(
                    f"{type(self).__name__}.forward: expected distributions made with the spec "
                    f"{self.action_spec}, got {example.spec}."
                )
            try:
                type_spec.list_tensors(example)
            except TypeError as error:
                migrations.refuse_if_new(error)
            info_space, base_noise = record_info(example.record_spec), example.base_noise
        self._base_noise, self._traits = np.array(base_noise, bool), None
        self.set_layouts(*spaces, info_space, self.bounds_paths)

    def forward(self, rows: Rows) -> tuple[Nest, Nest]:
        """From `N` rows to the distribution of their actions, and the state after them.

        It must draw nothing, and treat each row by itself.

        Returns:
            A `distributions.Distribution` with batch shape `[N]`, or a nest of them like the
            action, in which TFP's own may stand; and the next state, `()` without memory.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward.")

    def pure_step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        """The step that `act`, `CompiledPolicy` and every kind of export trace.

        All randomness comes in through `noise`, so that one seed gives one action everywhere.
        The action and its log-prob come from one pass, so the score is exact at the bounds.

        Args:
            rows: `N` observations, each with its state.
            noise: Standard normal float32 `[N, noise_size]`, or `None` for the greedy step.

        Returns:
            A `Step` of tensors `[N, ...]`, in the dtypes of `Rows`.
        """
        distribution, state = self.pure_distribution(rows)
        draw = distribution.draw(noise)
        return Step(draw.value, draw.log_prob, state, record_info(draw.record))

    def pure_distribution(self, rows: Rows) -> tuple[Distribution, Nest]:
        """What `log_probs`, `distribution` and `unroll` trace. It draws nothing.

        Returns:
            The distribution of `pure_step`'s action, with batch shape `[N]`, and the state
            after the rows. Given `rows.info`, it scores that step's action exactly.
        """
        parts, state = self.forward(rows)
        return self._joint(parts, rows), state

    @property
    def info_spec(self) -> dict[str, Nest]:
        """The specs of `Step.info`."""
        return self.caller.spaces["info"].nest

    @property
    def noise_size(self) -> int:
        """How many standard normal numbers `pure_step` takes for each row."""
        return len(self._base_noise)

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        """bool `[noise_size]`: the columns that a Gaussian or a flow maps smoothly to actions."""
        return self._base_noise

    @property
    def sub_policies(self) -> tuple[Policy, ...]:
        """The policies that this one holds, not counting those inside them."""
        return tuple(each for each in compat.held_layers(self) if isinstance(each, Policy))

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        """The path of each observation leaf that is a mask, and of the action leaf it restricts.

        The latter is `None` for a mask on something else, such as a latent.
        """
        return {}

    @property
    def bounds_paths(self) -> dict[Path, Path]:
        """The path of each observation leaf that holds bounds, and of the action leaf it bounds."""
        return {}

    @property
    def parent_paths(self) -> dict[Path, tuple[Path, ...]]:
        """The path of each action leaf that depends on others, and the paths of those."""
        return {}

    @property
    def has_memory(self) -> bool:
        """Whether the action's distribution depends on the state, and so on earlier steps."""
        return self.state_spec != ()

    @property
    def needs_info(self) -> bool:
        """Whether an action has a log-prob only with its step's `info`, as with a random latent."""
        return False

    def traits(self) -> Traits:
        """For the library's own use. No property, since Keras reads each of those as it saves."""
        if self._traits is None:
            with tf.init_scope(), training.inference():
                rows = self._example_rows()
                example, _ = self.pure_distribution(rows)
                self._traits = Traits(rows, example, self._has_latent(), self._network())
        return self._traits

    def check_likelihood_ratios(self) -> None:
        """Raises `ValueError` unless ratios of `log_prob` can train all the trainable weights.

        That takes a density, which must be the one that drew the values. PPO and TRPO call this.
        """
        if not self.trainable_variables:
            return
        for part in self.sub_policies:
            part.check_likelihood_ratios()
        if not self.sub_policies:
            self.traits().require_density()

    def update_normalizer(self, observations: Nest) -> None:
        """Adds observations to the statistics that `normalize=True` keeps, if there are any.

        Args:
            observations: A nest like `observation_spec`, with any batch shape. A leaf that is
                `None` keeps its statistics, and so does a frozen part of the policy.
        """
        for part in self.sub_policies:
            if part.observation_spec == self.observation_spec:
                part.update_normalizer(observations)

    @no_autograph
    def act(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        seed: Seed = None,
        temperature: Nest = 1.0,
        deterministic: TensorLike = False,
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
        return self._act(("action",), observations, state, **options).action

    @no_autograph
    def actions_and_log_probs(
        self, observations: Nest, state: Nest = None, **options: Any
    ) -> tuple[Nest, tf.Tensor]:
        """The action and the log-prob of `act(...)`."""
        return self._act(("action", "log_prob"), observations, state, **options)[:2]

    @no_autograph
    def log_probs(
        self,
        observations: Nest,
        actions: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        info: Nest = None,
        temperature: Nest = 1.0,
    ) -> tf.Tensor:
        """Scores actions, each row as a step of its own; for sequences use `unroll`.

        With the `info` of the step that drew them the result is exact even for saturated
        actions. Without it, it is finite on the bounds; but a policy that `needs_info` raises.
        """
        if info is None and self.needs_info:
            raise ValueError(NEEDS_INFO)
        call = self.caller.read(
            observations, action=actions, state=state, first=first, info=info,
            temperature=temperature,
        )  # fmt: skip

        def score(given: Unpacked) -> tf.Tensor:
            log_probs = self.pure_distribution(given.rows)[0].score(given.arguments["action"])
            return given.unflatten(given.mark_invalid(log_probs))

        return self.caller.run("log_probs", score, call)

    @no_autograph
    def distribution(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        info: Nest = None,
        temperature: Nest = 1.0,
    ) -> Distribution:
        """The distribution of the next action; given `info`, it scores that step exactly."""
        call = self.caller.read(
            observations, state=state, first=first, info=info, temperature=temperature
        )
        return self.caller.run("distribution", lambda given: self._distribute(given)[0], call)

    @no_autograph
    def unroll(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        info: Nest = None,
        temperature: Nest = 1.0,
        valid: TensorLike | None = None,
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
        call = self.caller.read(
            observations, sequence=True, state=state, first=first, info=info,
            temperature=temperature, valid=valid,
        )  # fmt: skip
        return self.caller.run("unroll", self._distribute, call)

    def diagnostics(
        self, observations: Nest, state: Nest = None, **options: Any
    ) -> dict[str, tf.Tensor]:
        """Means over the batch, such as `entropy`, `scale` and `saturation`.

        `saturation` is the chance that a dimension lands within 0.5% of its range from a
        bound. Takes the options of `distribution`.
        """
        statistics = self.distribution(observations, state, **options).diagnostics()
        return {name: tf.reduce_mean(values) for name, values in statistics.items()}

    def summary(self, print_fn: Callable[[str], object] | None = None) -> None:
        """Prints a table of the leaves' encodings, the torso, the heads, the state and the weights.

        Running statistics count as frozen weights, and a shared layer counts once.

        Args:
            print_fn: Called with each line, in place of `print`.
        """
        for line in table(self):
            (print_fn or print)(line)

    def call(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A policy is not called like a Keras model: use its act, actions, log_probs or "
            "distribution method."
        )

    def get_config(self) -> dict[str, Any]:
        self._build_layers()
        return super().get_config()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        policy = super().from_config(config)
        policy._build_layers()
        return policy

    def _has_latent(self) -> bool:
        return self.needs_info

    def _network(self) -> Network:
        return Network()

    def _example_rows(self) -> Rows:
        return example_rows(self.observation_spec, self.state_spec, self.caller.bounded)

    def _build_layers(self) -> None:
        """Builds and lists what was made after `set_specs`, as a wrapper's own layers are."""
        if self.caller and not all(layer.built for layer in compat.all_layers(self)):
            self.pure_step(self._example_rows(), None)
        self.list_weights()

    def _act(
        self,
        fields: Sequence[str],
        observations: Nest,
        state: Nest,
        first: TensorLike | None = None,
        seed: Seed = None,
        temperature: Nest = 1.0,
        deterministic: TensorLike = False,
    ) -> Step:
        call, greedy = self.caller.read_act(
            observations, state, first, seed, temperature, deterministic
        )

        def act(given: Unpacked) -> Step:
            step = given.step(self.pure_step, None if greedy else given.noise(self.noise_size))
            spaces = self.caller.spaces
            parts: dict[str, Any] = dict.fromkeys(Step._fields, ())
            for name in fields:
                part = getattr(step, name)
                parts[name] = spaces[name].map(calls.to_space, part) if name in spaces else part
            return given.unflatten(Step(**parts))

        return self.caller.run((fields, greedy), act, call)

    def _joint(self, parts: Nest, rows: Rows) -> Distribution:
        """What `forward` gave, as one distribution of ours that has the rows' record."""
        if not isinstance(parts, Distribution):
            parts = adapt_parts(parts, self.caller.spaces["action"])
        joint = parts if isinstance(parts, Distribution) else distributions.Joint(parts)
        record = (rows.info or {}).get("unsquashed")
        return joint if record is None else joint.with_record(record)

    def _distribute(self, given: Unpacked) -> tuple[Distribution, Nest]:
        distribution, state = self.pure_distribution(given.rows)
        distribution = self._batched(distribution, given)
        return distribution, self.caller.spaces["state"].map(calls.to_space, state)

    def _batched(self, distribution: Distribution, given: Unpacked) -> Distribution:
        if compat.under_xla():  # It drops assertions.
            distribution = map_rows(given.mark_invalid, distribution)
        if len(given.batch_shape) != 1:
            distribution = distributions.reshape(distribution, given.batch_shape)
        return distribution


def _refuse_own_methods(kind: type[Policy]) -> None:
    for name in _FINAL:
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if owner not in Policy.__mro__ and name not in vars(owner).get("_adds_options_to", ()):
            raise _skipped(owner, name)


def _skipped(kind: type, name: str) -> TypeError:
    return TypeError(
        f"{kind.__name__} cannot have its own `{name}`: exports, CompiledPolicy, wrappers and "
        f"learners would skip it. Override {_FINAL[name]} instead, for example in a PolicyWrapper."
    )


def record_info(record: Nest) -> dict[str, Nest]:
    """The `info`, or its spec, that carries a distribution's record."""
    return {"unsquashed": record} if tree.flatten(record) else {}


def require_policy(value: object, name: str) -> None:
    """Refuses anything but a policy whose constructor has declared its specs."""
    if not isinstance(value, Policy):
        hint = " Wrap it in tfpolicies.QPolicy." if isinstance(value, DiscreteActionValues) else ""
        raise TypeError(f"{name}: expected a tfpolicies.Policy, got {type(value).__name__}.{hint}")
    value._build_layers()
