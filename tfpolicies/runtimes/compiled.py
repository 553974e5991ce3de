"""A policy converted to LiteRT, for acting at small batch sizes in microseconds."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfpolicies._core import calls, portable, substitution
from tfpolicies._core.calls import Call, as_batch_shape
from tfpolicies._core.layers import tf_variables
from tfpolicies._core.layout import Builder, Layout, builder, working_dtype
from tfpolicies._system import checks, compat, forks
from tfpolicies._system.notices import warn_once
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.runtimes.litert import converter
from tfpolicies.runtimes.step import Tensors, step_weights, trace
from tfpolicies.specs import Array, BatchSize, Nest, Seed, Spec, TensorLike
from tfpolicies.step import Step

Leaves: TypeAlias = Sequence[np.ndarray]
# One kind of call: from its leaves, the noise and the weights, end to end, to the step's leaves.
FlatStep: TypeAlias = Callable[[Sequence[Any]], list[tf.Tensor]]
Runner: TypeAlias = "_LiteRtRunner | _GraphRunner"

_MANY_PIXELS = 20_000
_logger = logging.getLogger(__name__)
_NESTS = ("action", "state", "info")


class CompiledPolicy:
    """A snapshot of a policy that acts with NumPy in and out.

    Threads may share it, and take turns. A forked child may use it for the kinds of call that
    were made before the fork, and, unless `random` is given, draws its own noise.

    LiteRT has no assertions: a non-finite state, a non-finite or out-of-range observation, or a
    mask that allows nothing, gives a NaN log-prob. If the policy does not convert, this logs why
    and uses `tf.function`.

    Args:
        policy: The policy.
        batch_size: The number of rows to compile for. Other batches run in padded chunks.
        random: What calls with no seed draw their noise from. That is the fastest way to act
            repeatably, but unlike a seed it gives other actions than the other runtimes do.

    Attributes:
        uses_litert: False if it has fallen back to `tf.function`.
    """

    _refreshed = False  # Constant weights run fastest. Once they change, they are inputs.

    def __init__(
        self, policy: Policy, batch_size: int = 1, *, random: np.random.Generator | None = None
    ) -> None:
        require_policy(policy, "policy")
        if not (random is None or isinstance(random, np.random.Generator)):
            raise TypeError(f"random: expected a NumPy Generator, got {type(random).__name__}.")
        self.policy, self.batch_size = policy, checks.integer(batch_size, "batch_size")
        self.observation_spec, self.action_spec = policy.observation_spec, policy.action_spec
        self.state_spec, self.info_spec = policy.state_spec, policy.info_spec
        self._caller, self._spaces = policy.caller, policy.caller.spaces
        self._builders = [_builder(self._spaces[name]) for name in _NESTS]
        self._random, self._lock = random, forks.Lock()
        self._all_floats = all(spec.is_continuous for spec in self._spaces["action"].specs)
        self._runners: dict[Hashable, Runner] = {}
        self._checked: dict[Hashable, Runner] = {}

        self._variables = tf_variables(step_weights(policy))
        self._reader = calls.Graph(self._weights_in_graph, [])
        self._weights = self._read_weights()
        self._unfed: set[int] = set()
        self.uses_litert = not self._prefers_graph()
        if not self._refreshed:
            example = self._spaces["observation"].zeros([self.batch_size])
            self._runner(self._caller.read(example), greedy=False)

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
        """As `Policy.act`. With no seed it is fastest, since a seed is hashed in the graph."""
        random = self._random or forks.fresh_random()
        # Whether a lone array is valid depends on its shape and dtype, so one check will do.
        kind = None
        if state is None and first is None and type(observations) is np.ndarray:
            if type(deterministic) is bool and type(temperature) is float and temperature == 1:
                if seed is None or deterministic:
                    kind = observations.shape, observations.dtype, deterministic
        with self._lock.current:
            if kind in self._checked:
                outputs = iter(self._checked[kind]([observations], random))
            else:
                call, greedy = self._caller.read_act(
                    observations, state, first, seed, temperature, deterministic
                )
                if math.prod(call.batch_shape) == self.batch_size:
                    runner = self._runner(call, greedy)
                    outputs = iter(runner(call.flat, random))
                    if kind is not None and call.flat[0] is observations:
                        self._checked[kind] = runner
                else:
                    outputs = iter(self._in_chunks(call, greedy, random))
        action, state, info = self._builders
        return Step(action(outputs), next(outputs), state(outputs), info(outputs))

    def actions(self, observations: Nest, state: Nest = None, **options: Any) -> Nest:
        """`act(...).action`. A bad row gets NaN, or, if actions are discrete, raises an error."""
        step = self.act(observations, state, **options)
        if not self._all_floats and math.isnan(sum(step.log_prob.flat)):
            # The live policy names the leaf that is wrong.
            self.policy.act(observations, state, first=options.get("first"))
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
        self._take(self._read_weights())

    def _prefers_graph(self) -> bool:
        return False

    def _take(self, weights: list[np.ndarray]) -> None:
        with self._lock.current:
            is_stale = any(not np.array_equal(self._weights[i], weights[i]) for i in self._unfed)
            self._weights = weights
            if is_stale or not self._refreshed:
                self._runners, self._checked, self._refreshed = {}, {}, True
            for runner in self._runners.values():
                runner.feed(self._weights)

    def _weights_in_graph(self) -> list[tf.Tensor]:
        return [_swap(tf.convert_to_tensor(each)) for each in self._variables]

    def _read_weights(self) -> list[np.ndarray]:
        return [each.numpy() for each in self._reader([])]

    def _runner(self, call: Call, greedy: bool) -> Runner:
        key = (greedy, call.batch_shape, *call.leaves)
        if key not in self._runners:
            self._runners[key] = self._convert(call, greedy)
        return self._runners[key]

    def _convert(self, example: Call, greedy: bool) -> Runner:
        """To LiteRT; or else it says why not, and traces a TensorFlow graph."""
        policy, leaves = self.policy, list(map(np.asarray, example.flat))
        draws = not greedy and "seed" not in example.leaves
        noise = np.zeros((self.batch_size, policy.noise_size if draws else 0), np.float32)

        def flat_step(inputs: Sequence[Any]) -> list[tf.Tensor]:
            drawn, *weights = inputs[len(leaves) :]
            swapped = substitution.with_weights(step_weights(policy), list(map(_swap, weights)))
            with swapped, portable.operations(policy):
                given = policy.caller.unpack(example.with_flat(list(inputs[: len(leaves)])))
                if not noise.size:
                    drawn = None if greedy else given.noise(policy.noise_size)
                step = given.unflatten(given.step(policy.pure_step, drawn))
            if not (self.uses_litert or self._prefers_graph()):
                given.checks.require()
            self._note_unfed_weights()
            action, state, info = (self._spaces[x].flatten(getattr(step, x)) for x in _NESTS)
            return [*action, step.log_prob, *state, *info]

        if self.uses_litert:
            try:
                return _LiteRtRunner(flat_step, leaves, noise, self._weights, self._refreshed)
            except converter.ConversionError as error:
                _logger.warning("CompiledPolicy falls back to tf.function. %s", error)
            except compat.LiteRtMissing as error:
                warn_once(f"Policies act through tf.function, which is slower. {error}")
        self.uses_litert = False
        return _GraphRunner(flat_step, leaves, noise, self._weights)

    def _note_unfed_weights(self) -> None:
        """Finds the weights that the graph being traced reads from their variables, not as fed.

        A layer's own `tf.function` does that. It is harmless in a frozen, pretrained part.
        """
        captured = set(map(id, tf.compat.v1.get_default_graph().external_captures))
        for index, weight in enumerate(step_weights(self.policy)):
            if id(self._variables[index].handle) in captured:
                if weight.trainable:
                    raise ValueError(
                        f"policy: it reads its weight {weight.value.name} inside a tf.function of "
                        "its own, where a snapshot cannot take its place. Remove that decorator, "
                        "or freeze the layer."
                    )
                self._unfed.add(index)

    def _in_chunks(self, call: Call, greedy: bool, random: np.random.Generator) -> Leaves:
        size, rank = math.prod(call.batch_shape), len(call.batch_shape)
        leaves = [np.reshape(leaf, (size, *leaf.shape[rank:])) for leaf in call.flat]
        if not size:
            specs = [*self._spaces["action"].specs, Spec()]
            specs += self._spaces["state"].specs + self._spaces["info"].specs
            return [np.zeros(call.batch_shape + s.shape, working_dtype(s)) for s in specs]
        results = []
        for start in range(0, size, self.batch_size):
            rows = np.minimum(np.arange(start, start + self.batch_size), size - 1)
            chunk = call._replace(batch_shape=rows.shape).with_flat([leaf[rows] for leaf in leaves])
            results.append(self._runner(chunk, greedy)(chunk.flat, random))
        joined = [np.concatenate(parts)[:size] for parts in zip(*results, strict=True)]
        # The empty index turns an array with no axes into a scalar, as LiteRT's own results are.
        return [each.reshape(call.batch_shape + each.shape[1:])[()] for each in joined]


class TrainingActor(CompiledPolicy):
    """For weights that will change. It converts each kind of call once, when that is first made."""

    _refreshed = True

    def _prefers_graph(self) -> bool:
        """LiteRT's fast convolutions need constant weights. Small ones gain more from its calls."""
        has_convolutions = any(len(each.shape) > 3 for each in self._variables)
        numbers = self.batch_size * sum(spec.size for spec in self._spaces["observation"].specs)
        return has_convolutions and numbers >= _MANY_PIXELS

    def read_in_graph(self) -> tf.Tensor:
        """The weights as one vector; empty unless all are float32.

        An update that returns it saves `refresh` its own call of a graph.
        """
        weights = [tf.reshape(each, [-1]) for each in self._weights_in_graph()]
        is_uniform = {each.dtype for each in weights} == {tf.float32}
        return tf.concat(weights, axis=0) if is_uniform else tf.zeros([0])

    def take(self, vector: np.ndarray) -> None:
        """As `refresh`, with what `read_in_graph` gave."""
        weights, start = [], 0
        for old in self._weights:
            weights.append(vector[start : start + old.size].reshape(old.shape))
            start += old.size
        self._take(weights)


class _LiteRtRunner:
    """Runs one kind of call at fixed shapes. LiteRT takes no empty tensors, so those are constants.

    It is not thread-safe.
    """

    def __init__(
        self,
        step: FlatStep,
        leaves: Leaves,
        noise: np.ndarray,
        weights: Leaves,
        feeds_weights: bool,
    ) -> None:
        arrays, count = [*leaves, noise, *weights], len(leaves) + 1
        names = [f"x{index}" for index in range(len(arrays))]
        fed = zip(names, arrays if feeds_weights else arrays[:count])
        self._noise = noise
        self._empty: dict[int, np.ndarray] = {}

        def function(inputs: Tensors) -> Tensors:
            outputs = step(list(map(inputs.get, names, arrays)))
            for index, output in enumerate(outputs):
                if output.shape.num_elements() == 0:
                    self._empty[index] = np.zeros(output.shape, output.dtype.as_numpy_dtype)
            return {f"y{i:05}": output for i, output in enumerate(outputs) if i not in self._empty}

        specs = {name: tf.TensorSpec(x.shape, x.dtype) for name, x in fed if x.size}
        model = converter.convert([trace("step", function, specs, for_converter=True)])
        self._interpreter = converter.interpreter_for(model)
        signature = self._interpreter.get_signature_runner()
        inputs, outputs = signature.get_input_details(), signature.get_output_details()
        slots = [inputs[name]["index"] if name in inputs else None for name in names]
        self._input_slots, self._weight_slots = slots[:count], slots[count:]
        self._output_slots = [outputs[name]["index"] for name in sorted(outputs)]
        self.feed(weights)

    def feed(self, weights: Leaves) -> None:
        """Acts with these weights from now on."""
        for slot, weight in zip(self._weight_slots, weights, strict=True):
            if slot is not None:
                self._interpreter.set_tensor(slot, weight)

    def __call__(self, leaves: list[Any], random: np.random.Generator) -> Leaves:
        """The step's leaves; any noise that it takes is drawn from `random`."""
        random.standard_normal(dtype=np.float32, out=self._noise)
        interpreter = self._interpreter
        leaves.append(self._noise)
        for slot, array in zip(self._input_slots, leaves, strict=True):
            if slot is not None:
                interpreter.set_tensor(slot, array)
        try:
            interpreter.invoke()
        except RuntimeError as error:  # Its text repeats all earlier failures, so one line will do.
            cause = str(error).strip().splitlines()[0].partition("Node number")[0]
            raise ValueError(
                f"observation: a layer of the policy cannot take it: {cause}"
            ) from None
        outputs = list(map(interpreter.get_tensor, self._output_slots))
        for index, array in self._empty.items():
            outputs.insert(index, array)
        return outputs


class _GraphRunner:
    """The same in TensorFlow."""

    def __init__(self, step: FlatStep, leaves: Leaves, noise: np.ndarray, weights: Leaves) -> None:
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in (*leaves, noise, *weights)]
        self._graph = calls.Graph(lambda *inputs: step(inputs), specs)
        self._noise = noise
        self.feed(weights)

    def feed(self, weights: Leaves) -> None:
        self._weights = list(map(tf.constant, weights))

    def __call__(self, leaves: list[Any], random: np.random.Generator) -> Leaves:
        random.standard_normal(dtype=np.float32, out=self._noise)
        return [each.numpy() for each in self._graph([*leaves, self._noise, *self._weights])]


def _swap(weight: tf.Tensor) -> tf.Tensor:
    """LiteRT wants matrices transposed; fed that way, it need not transpose them each call."""
    return tf.transpose(weight) if len(weight.shape) == 2 else weight


def _builder(layout: Layout) -> Builder:
    """Takes a nest's leaves from an iterator, in the spaces' own dtypes."""

    def for_leaf(spec: Spec) -> Builder:
        if spec.dtype == working_dtype(spec):
            return next
        return lambda leaves: calls.to_space(spec, next(leaves))

    return builder(layout.nest, for_leaf)
