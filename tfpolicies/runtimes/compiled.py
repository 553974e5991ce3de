"""A policy converted to LiteRT, for acting at small batch sizes in microseconds."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpolicies._core import errors, graphs, tensors
from tfpolicies._core.arguments import Call, as_batch_shape
from tfpolicies._core.layout import Builder, Layout, builder
from tfpolicies._system import checks, compat
from tfpolicies._system.notices import warn_once
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.runtimes import lowering
from tfpolicies.specs import Array, BatchSize, Nest, Seed, Spec, TensorLike
from tfpolicies.step import Step

Arrays = Sequence[np.ndarray]
_logger = logging.getLogger(__name__)


class CompiledPolicy:
    """A snapshot of a policy that acts with NumPy in and out. Not thread-safe.

    LiteRT has no assertions: a non-finite observation, or a mask that allows nothing, gives
    a NaN log-prob. If the policy does not convert, this logs why and uses `tf.function`.

    Args:
        policy: The policy.
        batch_size: The number of rows to compile for. Other batches run in padded chunks.

    Attributes:
        uses_litert: False if it has fallen back to `tf.function`.
    """

    def __init__(self, policy: Policy, batch_size: int = 1) -> None:
        require_policy(policy, "policy")
        batch_size = checks.integer(batch_size, "batch_size")
        self.policy, self.batch_size, self.uses_litert = policy, batch_size, True
        self.observation_spec, self.action_spec = policy.observation_spec, policy.action_spec
        self.state_spec, self.info_spec = policy.state_spec, policy.info_spec
        self._arguments = lowering.arguments_of(policy)
        self._spaces = self._arguments.spaces
        variables = [each.value for each in lowering.float_weights(policy)]
        self._reader = graphs.trace(lambda: [_swap(tf.convert_to_tensor(v)) for v in variables], [])
        self._weights = self._read_weights()
        self._refreshed = False
        self._programs: dict[Any, _Program] = {}
        self._checked: dict[Any, _Program] = {}
        self._random = np.random.default_rng()
        self._noise_size = policy.noise_size
        self._builders = [_builder(self._spaces[name]) for name in ("action", "state", "info")]
        example = self._spaces["observation"].zeros([batch_size])
        self._program(self._arguments.read(example), greedy=False)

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
        """As `Policy.act`. Of the repeatable seeds, a NumPy `Generator` is the fastest."""
        random = self._random
        if isinstance(seed, np.random.Generator):
            random, seed = seed, None
        # Whether a lone array is valid depends on its shape and dtype, so one check will do.
        kind = None
        no_options = state is None and first is None and seed is None
        if no_options and type(observations) is np.ndarray and type(deterministic) is bool:
            if type(temperature) is float and temperature == 1:
                kind = observations.shape, observations.dtype, deterministic
        if kind in self._checked:
            outputs = iter(self._checked[kind]([observations], random))
        else:
            call, greedy = self._arguments.read_act(
                observations, state, first, seed, temperature, deterministic
            )
            if math.prod(call.batch_shape) == self.batch_size:
                program = self._program(call, greedy)
                outputs = iter(program(call.flat, random))
                if kind is not None and call.flat[0] is observations:
                    self._checked[kind] = program
            else:
                outputs = iter(self._in_chunks(call, greedy, random))
        action, state, info = self._builders
        return Step(action(outputs), next(outputs), state(outputs), info(outputs))

    def actions(self, observations: Nest, state: Nest = None, **options: Any) -> Nest:
        """`act(...).action`. With no log-prob to carry a NaN, a bad row raises an error here."""
        step = self.act(observations, state, **options)
        if math.isnan(step.log_prob.sum() if step.log_prob.ndim else step.log_prob):
            self.policy.act(observations, state)  # The live policy names the leaf that is wrong.
            raise FloatingPointError("The policy's log-prob is NaN: its weights have diverged.")
        return step.action

    def actions_and_log_probs(
        self, observations: Nest, state: Nest = None, **options: Any
    ) -> tuple[Nest, Array]:
        """The action and the log-prob of `act(...)`."""
        return self.act(observations, state, **options)[:2]

    def initial_state(self, batch_size: BatchSize = None) -> Nest:
        """As `Policy.initial_state`, in NumPy."""
        return self._spaces["state"].zeros(as_batch_shape(batch_size))

    def refresh(self) -> None:
        """Takes the policy's current weights. Only the first call leads to a new conversion."""
        self._weights = self._read_weights()
        if not self._refreshed:
            # Constant weights run fastest, but from now on they are inputs.
            self._programs, self._checked, self._refreshed = {}, {}, True
        for program in self._programs.values():
            program.feed(self._weights)

    def _read_weights(self) -> list[np.ndarray]:
        return [each.numpy() for each in graphs.run(self._reader, []) or ()]

    def _program(self, call: Call, greedy: bool) -> _Program:
        key = (greedy, call.batch_shape, *call.leaves)
        program = self._programs.get(key)
        if program is None:
            draws = self._noise_size and not greedy and "seed" not in call.leaves
            noise = np.zeros((self.batch_size, self._noise_size if draws else 0), np.float32)
            program = _Program(self._function(call, greedy), call.flat, noise, self._weights)
            if self.uses_litert:
                try:
                    program.lower(constant_weights=not self._refreshed)
                except lowering.ConversionError as error:
                    _logger.warning("CompiledPolicy falls back to tf.function. %s", error)
                    self.uses_litert = False
                except compat.LiteRtMissing as error:
                    warn_once(f"Policies act through tf.function, which is slower. {error}")
                    self.uses_litert = False
            self._programs[key] = program
        return program

    def _function(self, example: Call, greedy: bool) -> Callable[..., list[tf.Tensor]]:
        def function(
            leaves: list[tf.Tensor], noise: tf.Tensor, weights: list[tf.Tensor]
        ) -> list[tf.Tensor]:
            weights = [_swap(each) for each in weights]
            noise = noise if noise.shape[1] else None
            step = lowering.step_with_weights(
                self.policy, weights, example.with_flat(leaves), greedy, noise
            )
            action, state, info = (
                self._spaces[name].flatten(getattr(step, name))
                for name in ("action", "state", "info")
            )
            return [*action, step.log_prob, *state, *info]

        return function

    def _in_chunks(self, call: Call, greedy: bool, random: np.random.Generator) -> Arrays:
        size, rank = math.prod(call.batch_shape), len(call.batch_shape)
        leaves = [np.reshape(leaf, (size, *leaf.shape[rank:])) for leaf in call.flat]
        if not size:
            raise ValueError(f"observation: expected at least one row, got {call.batch_shape}.")
        results = []
        for start in range(0, size, self.batch_size):
            rows = np.minimum(np.arange(start, start + self.batch_size), size - 1)
            chunk = call._replace(batch_shape=rows.shape).with_flat([leaf[rows] for leaf in leaves])
            results.append(self._program(chunk, greedy)(chunk.flat, random))
        joined = [np.concatenate(parts)[:size] for parts in zip(*results, strict=True)]
        return [each.reshape(call.batch_shape + each.shape[1:]) for each in joined]


class _Program:
    """One kind of call: `function(leaves, noise, weights)` at fixed shapes."""

    def __init__(
        self, function: Callable[..., Any], leaves: Arrays, noise: np.ndarray, weights: Arrays
    ) -> None:
        self._function, self._leaves, self._noise = function, list(map(np.asarray, leaves)), noise
        self._graph = tf.function(function, autograph=False)
        self._interpreter: lowering.Interpreter | None = None
        self._weights = weights

    def lower(self, constant_weights: bool) -> None:
        """Moves to LiteRT, which takes no empty tensors: those become constants."""
        count = len(self._leaves)
        arrays = [*self._leaves, self._noise, *self._weights]
        fed = range(count + 1 if constant_weights else len(arrays))
        names = {index: f"x{index}" for index in fed if arrays[index].size}
        empty: dict[int, np.ndarray] = {}

        def function(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            given = dict(zip(names, inputs, strict=True))
            every = [given.get(index, array) for index, array in enumerate(arrays)]
            outputs = self._function(every[:count], every[count], every[count + 1 :])
            for index, output in enumerate(outputs):
                if output.shape.num_elements() == 0:
                    empty[index] = np.zeros(output.shape, output.dtype.as_numpy_dtype)
            return {f"y{i:05}": output for i, output in enumerate(outputs) if i not in empty}

        specs = [lowering.spec_of(arrays[index], name) for index, name in names.items()]
        _, self._interpreter = lowering.convert({"step": (function, specs)})
        inputs, outputs = _slots(self._interpreter)
        slots = [inputs.get(f"x{index}") for index in range(len(arrays))]
        self._input_slots, self._weight_slots = slots[: count + 1], slots[count + 1 :]
        self._output_slots = [slot for _, slot in sorted(outputs.items())]
        self._empty = empty
        self.feed(self._weights)

    def feed(self, weights: Arrays) -> None:
        self._weights = weights
        if self._interpreter is not None:
            for slot, weight in zip(self._weight_slots, weights, strict=True):
                if slot is not None:
                    self._interpreter.set_tensor(slot, weight)

    def __call__(self, leaves: list[Any], random: np.random.Generator) -> Arrays:
        random.standard_normal(dtype=np.float32, out=self._noise)
        interpreter = self._interpreter
        if interpreter is None:
            return self._fall_back(leaves)
        leaves.append(self._noise)
        for slot, array in zip(self._input_slots, leaves, strict=True):
            if slot is not None:
                interpreter.set_tensor(slot, array)
        interpreter.invoke()
        outputs = list(map(interpreter.get_tensor, self._output_slots))
        for index, array in self._empty.items():
            outputs.insert(index, array)
        return outputs

    def _fall_back(self, leaves: list[Any]) -> Arrays:
        try:
            outputs = self._graph(leaves, self._noise, self._weights)
        except tf.errors.InvalidArgumentError as error:
            raise errors.as_value_error(error) from None
        return [output.numpy() for output in outputs]


def _slots(interpreter: lowering.Interpreter) -> tuple[dict[str, int], dict[str, int]]:
    """The tensor index of each named input, and of each named output."""
    runner = interpreter.get_signature_runner()
    inputs, outputs = runner.get_input_details(), runner.get_output_details()
    return {k: v["index"] for k, v in inputs.items()}, {k: v["index"] for k, v in outputs.items()}


def _swap(weight: tf.Tensor) -> tf.Tensor:
    """LiteRT wants matrices transposed; fed that way, it need not transpose them each call."""
    return tf.transpose(weight) if len(weight.shape) == 2 else weight


def _builder(layout: Layout) -> Builder:
    """Takes a nest's leaves from an iterator, in the spaces' own dtypes."""

    def for_leaf(spec: Spec) -> Builder:
        if spec.dtype == tensors.working_dtype(spec):
            return next
        return lambda leaves: tensors.to_space(spec, next(leaves))

    return builder(layout.nest, for_leaf)
