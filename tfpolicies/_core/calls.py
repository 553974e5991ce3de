"""The way of one call to a policy or a critic: checked, flattened to rows, and traced once."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf
import tree

from tfpolicies._core.layout import (
    Builder,
    Layout,
    Shape,
    as_array,
    builder,
    compatible,
    working_layout,
)
from tfpolicies._core.rows import (
    Leaf,
    RowChecks,
    Rows,
    Size,
    Timeline,
    check_values,
    rebatch,
    require,
    reset_state,
    select_rows,
    shape_of,
    valid_row,
)
from tfpolicies._math import seeds
from tfpolicies._system import compat, forks, migrations
from tfpolicies._system.compat import Concrete
from tfpolicies.specs import MAX_DEPTH, BatchSize, Nest, Path, Seed, Space, Spec, TensorLike
from tfpolicies.step import Step

no_autograph = tf.autograph.experimental.do_not_convert
_T = TypeVar("_T")
_FEW_ROWS = 64
_POSITIVE = "{}: expected positive, finite numbers; for 0, pass deterministic=True."
_FAILED_ASSERTION = re.compile(r"assertion failed: \[(.*)\]")


class TrainingPass(NamedTuple):
    """What `training_pass` tells the calls inside it.

    Attributes:
        is_training: The `training` argument for users' layers.
        check: Given a model and `is_training`, raises if the pass would miss some of its layers.
    """

    is_training: bool
    check: Callable[[keras.Layer, bool], None]


current_pass: ContextVar[TrainingPass | None] = ContextVar("current_pass", default=None)


class Call(NamedTuple):
    """Checked arguments: arrays or tensors in working dtypes, all with the batch shape.

    Attributes:
        leaves: Each given argument's leaves.
        batch_shape: The observations' batch shape.
        sequence: Whether the batch shape is `[B, T]`, and the state's only `[B]`.
    """

    leaves: dict[str, list[Leaf]]
    batch_shape: tuple[Any, ...]
    sequence: bool

    @property
    def flat(self) -> list[Leaf]:
        """All leaves, in order."""
        return [leaf for leaves in self.leaves.values() for leaf in leaves]

    def with_flat(self, flat: list[Leaf]) -> Call:
        """The same call on other leaves, whose batch sizes may differ."""
        rest = iter(flat)
        leaves = {name: [next(rest) for _ in old] for name, old in self.leaves.items()}
        return Call(leaves, tuple(flat[0].shape[: len(self.batch_shape)]), self.sequence)

    @property
    def batch_sizes(self) -> list[Size]:
        """The batch shape, with tensors for the sizes that are not yet known."""
        return shape_of(self.leaves["observation"][0])[: len(self.batch_shape)]

    def batch_rank(self, name: str) -> int:
        """How many batch axes the argument has."""
        return 1 if self.sequence and name == "state" else len(self.batch_shape)

    def signature(self) -> list[tf.TensorSpec]:
        """Specs for `flat` that leave the batch sizes open."""
        return [
            tf.TensorSpec([None] * rank + list(leaf.shape[rank:]), leaf.dtype)
            for name, leaves in self.leaves.items()
            for leaf in leaves
            for rank in [self.batch_rank(name)]
        ]


class Unpacked(NamedTuple):
    """A checked call, with its batch axes flattened.

    Attributes:
        rows: What the policy or critic sees.
        arguments: Every argument that was given, as rows, by name.
        checks: The conditions on the arguments. The step adds its own, such as a mask's.
        is_valid: bool `[N]`, false where an argument is refused; `None` if none can be.
        batch_shape: The call's batch shape.
    """

    rows: Rows
    arguments: dict[str, Nest]
    checks: RowChecks
    is_valid: tf.Tensor | None
    batch_shape: list[Size]

    def unflatten(self, nest: Nest) -> Nest:
        """Rows `[N, ...]` as `[*batch_shape, ...]`."""
        return rebatch(nest, 1, self.batch_shape)

    def mark_invalid(self, values: tf.Tensor) -> tf.Tensor:
        """Puts NaN in the invalid rows, for the runtimes that drop assertions."""
        if self.is_valid is None or not values.dtype.is_floating:
            return values
        return select_rows(self.is_valid, values, tf.constant(np.nan, values.dtype))

    def noise(self, size: int) -> tf.Tensor | None:
        """Standard normal noise `[N, size]`: from the call's seeds, or else fresh."""
        if not size:
            return None
        if "seed" in self.arguments:
            return seeds.normal(self.arguments["seed"], size)
        return seeds.fresh_normal([math.prod(self.batch_shape), size])

    def step(
        self, pure_step: Callable[[Rows, tf.Tensor | None], Step], noise: tf.Tensor | None
    ) -> Step:
        """A policy's step, greedy in the rows that ask for it and NaN in the invalid ones."""
        step = pure_step(self.rows, noise)
        if "deterministic" in self.arguments:
            step = select_rows(self.arguments["deterministic"], pure_step(self.rows, None), step)
        action, log_prob = tree.map_structure(self.mark_invalid, (step.action, step.log_prob))
        return step._replace(action=action, log_prob=log_prob)


class Caller:
    """Makes a model's calls: `read` checks the arguments, and `run` computes on their rows.

    Attributes:
        spaces: The layouts of `observation`, `action`, `state` and `info`.
        working: Each argument's layout, in working dtypes.
        bounded: The path of each observation leaf that holds bounds, and the spec of their action.
    """

    def __init__(
        self,
        model: keras.Layer,
        observation: Space,
        action: Space,
        state: Space,
        info: Space,
        bounds_paths: Mapping[Path, Path] | None = None,
    ) -> None:
        self._model = model
        self._graphs: dict[Hashable, Graph] = {}
        nests = {"observation": observation, "action": action, "state": state, "info": info}
        self.spaces = {name: Layout(nest, name) for name, nest in nests.items()}
        if not self.spaces["observation"].specs:
            raise ValueError("observation: expected a space with at least one array, got none.")
        for name in ("observation", "action"):
            if any(len(path) > MAX_DEPTH for path in self.spaces[name].paths):
                message = f"{name}: expected a space nested at most {MAX_DEPTH} levels deep."
                migrations.refuse_if_new(ValueError(message))
        actions = dict(zip(self.spaces["action"].paths, self.spaces["action"].specs, strict=True))
        self.bounded = {path: actions[leaf] for path, leaf in (bounds_paths or {}).items()}
        self.working = {name: working_layout(each) for name, each in self.spaces.items()}
        for name in ("first", "valid", "deterministic"):
            self.working[name] = Layout(Spec((), bool), name)
        self.working["temperature"] = Layout(Spec(), "temperature")
        per_leaf = self.spaces["action"].map(lambda _: Spec())
        self.working["temperatures"] = Layout(per_leaf, "temperature")
        self.working["seed"] = Layout(Spec((2,), np.int64), "seed")

    def read(self, observations: Nest, sequence: bool = False, **given: Nest) -> Call:
        """Checks a call's arguments; those that are `None` are left out.

        Args:
            observations: They set the batch shape.
            sequence: Whether the batch shape is `[B, T]` and the state's is `[B]`.
            **given: Any other argument in `working`.
        """
        observed, batch_shape = read_leaves(self.working["observation"], observations)
        if sequence and (len(batch_shape) != 2 or batch_shape[1] == 0):
            raise ValueError(f"observation: expected batch shape (B, T), T > 0, got {batch_shape}.")
        call = Call({"observation": observed}, batch_shape, sequence)
        for name, value in given.items():
            if value is None or (name == "temperature" and type(value) is float and value == 1):
                continue
            if name == "seed":
                call.leaves[name] = [_row_seeds(value, call)]
            elif name in self.spaces:
                wanted = batch_shape[: call.batch_rank(name)]
                if leaves := self._read_batched(name, value, wanted):
                    call.leaves[name] = leaves
            else:
                name = "temperatures" if name == "temperature" and self._per_leaf(value) else name
                call.leaves[name] = self._read_option(name, value, call)
        return call

    def read_act(
        self,
        observations: Nest,
        state: Nest,
        first: TensorLike | None,
        seed: Seed,
        temperature: Nest,
        deterministic: TensorLike,
    ) -> tuple[Call, bool]:
        """Checks the arguments of `Policy.act`; returns the call, and whether all is greedy."""
        constant = isinstance(deterministic, (bool, np.bool_))
        greedy = constant and bool(deterministic)
        call = self.read(
            observations, state=state, first=first, seed=None if greedy else seed,
            temperature=temperature, deterministic=None if constant else deterministic,
        )  # fmt: skip
        return call, greedy

    def run(self, key: Hashable, function: Callable[[Unpacked], _T], call: Call) -> _T:
        """Runs `function` on the call's rows: in the caller's graph, or else in one of its own.

        That graph is traced once for each `key`, batch rank and set of arguments.
        """
        if running := current_pass.get():  # A stored graph would add no losses.
            running.check(self._model, running.is_training)
        elif _should_trace():
            key = (key, len(call.batch_shape), *call.leaves)
            if key not in self._graphs:
                self._graphs[key] = Graph(
                    lambda *flat: self._run_inline(function, call.with_flat(list(flat))),
                    call.signature(),
                )
            return self._graphs[key](call.flat, math.prod(call.batch_shape))
        require_eager_execution()
        forks.use_tensorflow()
        return self._run_inline(function, call)

    def unpack(self, call: Call, mend: bool = False) -> Unpacked:
        """Flattens the batch axes, fills in and resets the state, and notes the rows' conditions.

        Nothing is asserted yet. `mend` is as for `check_values`.
        """
        shape, given, checks = call.batch_sizes, {}, RowChecks.collecting()
        for name, leaves in call.leaves.items():
            rank = call.batch_rank(name)
            flat = rebatch(leaves, rank, [math.prod(shape[:rank])])
            given[name] = self.working[name].unflatten(flat)
        timeline = self._timeline(given, shape) if call.sequence else None
        observation = check_values(self.spaces["observation"], given["observation"], checks, mend)
        checks.observed = self.spaces["observation"].flatten(observation)
        if "state" in given:
            state = self._checked_state(given, timeline, checks, mend)
        else:
            size = math.prod(shape[: call.batch_rank("state")])
            state = self.working["state"].map(lambda s: tf.zeros([size, *s.shape], s.dtype))
        for name in given.keys() & {"temperature", "temperatures"}:
            layout = self.working[name]
            for leaf, label in zip(layout.flatten(given[name]), layout.names, strict=True):
                checks.add((leaf > 0) & (leaf < np.inf), _POSITIVE.format(label))
        temperature = given.get("temperature", given.get("temperatures"))
        rows = Rows(observation, state, temperature, given.get("info"), timeline, checks)
        return Unpacked(rows, given, checks, checks.passed(), shape)

    def _run_inline(self, function: Callable[[Unpacked], _T], call: Call) -> _T:
        given = self.unpack(call)
        if tf.executing_eagerly():  # Op by op, each is raised before it can cause a vaguer error.
            given.checks.require()
            return function(given._replace(rows=given.rows._replace(checks=RowChecks())))
        result = function(given)
        given.checks.require()
        return result

    def _timeline(self, given: dict[str, Nest], shape: list[Size]) -> Timeline:
        """Padding may hold anything, so this also puts a valid row in its place in `given`."""
        first, valid = given.get("first"), given.get("valid")
        first = tf.zeros(shape, tf.bool) if first is None else tf.reshape(first, shape)
        if valid is None:
            return Timeline(first, None)
        for name in given.keys() & {"observation", "action"}:
            row = valid_row(self.spaces[name], self.bounded if name == "observation" else None)
            given[name] = select_rows(valid, given[name], row)
        return Timeline(first, tf.reshape(valid, shape))

    def _checked_state(
        self, given: dict[str, Nest], timeline: Timeline | None, checks: RowChecks, mend: bool
    ) -> Nest:
        # Only floats are checked: the initial zeros need not lie within a category's range.
        floats, state = self.working["state"], given["state"]
        if timeline is None:
            state = reset_state(given["first"], state) if "first" in given else state
            return check_values(floats, state, checks, mend)
        starts = RowChecks.collecting()
        check_values(floats, reset_state(timeline.first[:, 0], state), starts)
        steps = shape_of(timeline.first)
        for messages, passes in starts.conditions:  # Each holds for all of its sequence.
            each_step = tf.broadcast_to(passes[:, None], [*steps, *passes.shape[1:]])
            checks.add(tf.reshape(each_step, [-1, *passes.shape[1:]]), *messages)
        return state

    def _read_batched(self, name: str, value: Nest, wanted: Shape) -> list[Leaf]:
        leaves, found = read_leaves(self.working[name], value)
        if leaves and not compatible(found, wanted):
            raise ValueError(
                f"{name}: expected batch shape {wanted}, to match the observations, got {found}."
            )
        return leaves

    def _per_leaf(self, temperature: Nest) -> bool:
        nested = not isinstance(self.spaces["action"].nest, Spec)
        return nested and isinstance(temperature, (Mapping, tuple))

    def _read_option(self, name: str, value: Nest, call: Call) -> list[Leaf]:
        """One value for the whole batch, or one for each row."""
        layout, leaves = self.working[name], []
        for part, spec, label in zip(
            layout.flatten(value), layout.specs, layout.names, strict=True
        ):
            leaf = read_leaf(part, spec, label)
            if len(leaf.shape) and not compatible(tuple(leaf.shape), call.batch_shape):
                raise ValueError(
                    f"{label}: expected a scalar or shape {call.batch_shape}, got {leaf.shape}."
                )
            if spec.is_continuous and not tf.is_symbolic_tensor(leaf):  # Else `unpack` checks it.
                if not np.all((leaf > 0) & (leaf < np.inf)):
                    raise ValueError(_POSITIVE.format(label))
            if not len(leaf.shape) and call.batch_shape:
                in_numpy = isinstance(leaf, np.ndarray) and None not in call.batch_shape
                leaf = (np if in_numpy else tf).broadcast_to(leaf, call.batch_sizes)
            leaves.append(leaf)
        return leaves


class Graph:
    """A traced function, whose calls take arrays or tensors that are known to fit its inputs.

    Args:
        function: From tensors to tensors and distributions, in dicts, tuples and lists.
        inputs: The specs of its arguments.
        jit_compile: Whether XLA compiles it.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        inputs: Sequence[tf.TensorSpec],
        jit_compile: bool = False,
    ) -> None:
        def flat_function(*leaves: tf.Tensor) -> list[tf.Tensor]:
            outputs: list[tf.Tensor] = []
            self._build = builder(function(*leaves), lambda leaf: _take_apart(leaf, outputs))
            return outputs

        concrete = trace(flat_function, inputs, jit_compile)
        self._call = compat.DirectCall(concrete)
        self._has_gpu = bool(tf.config.get_visible_devices("GPU"))
        self._has_loops = bool(concrete.graph.as_graph_def().library.function)

    def __call__(self, leaves: Sequence[TensorLike], rows: int | None = None) -> Nest:
        """Give the number of `rows` if it may differ from call to call."""
        forks.use_tensorflow()
        inputs = [each if isinstance(each, tf.Tensor) else tf.constant(each) for each in leaves]
        try:
            return self._build(iter(self._call(inputs, self._way(rows))))
        except tf.errors.InvalidArgumentError as error:
            raise _as_value_error(error) from None

    def _way(self, rows: int | None) -> compat.Way:
        if rows is None or self._has_gpu:
            return "fused"
        if rows <= _FEW_ROWS:  # Handing so little to another thread takes longer than doing it.
            return "unfused" if self._has_loops else "inline"
        # For each batch size, oneDNN keeps a copy of every fused layer's weights.
        return "fused" if rows.bit_count() == 1 else "unfused"


def trace(
    function: Callable[..., Nest], inputs: Sequence[tf.TensorSpec], jit_compile: bool = False
) -> Concrete:
    """The graph of a function of tensors."""
    forks.use_tensorflow()
    traced = tf.function(function, autograph=False, jit_compile=jit_compile or None)
    return traced.get_concrete_function(*inputs)


def call_layer(layer: keras.Layer, *inputs: tf.Tensor | Sequence[tf.Tensor] | Mapping) -> Any:
    """Calls a user's layer: in inference mode, unless this is a training pass that says so."""
    running = current_pass.get()
    # A private class's layers have names that TensorFlow allows only inside another scope.
    with tf.name_scope("layer"):
        return layer(*inputs, training=running is not None and running.is_training)


def read_leaves(layout: Layout, value: Nest) -> tuple[list[Leaf], tuple[Any, ...]]:
    """The checked leaves `[*batch, *spec.shape]`, and `batch`. Tensors keep their gradients."""
    leaves = list(map(read_leaf, layout.flatten(value), layout.specs, layout.names))
    return leaves, layout.batch_shape([tuple(leaf.shape) for leaf in leaves])


def read_leaf(value: TensorLike, spec: Spec, name: str) -> Leaf:
    """One array or tensor in the spec's dtype."""
    if isinstance(value, np.ndarray) or not _holds_tensor(value):
        return as_array(value, spec, name)
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.rank is None:
        raise ValueError(f"{name}: expected a tensor of known rank, ending in {spec.shape}.")
    if tensor.dtype == spec.dtype:
        return tensor
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise TypeError(f"{name}: expected {spec.dtype} numbers, got {tensor.dtype.name}.")
    if spec.is_continuous and tensor.dtype == tf.float64:
        largest = float(np.finfo(spec.dtype).max)  # A huge finite number stays finite.
        clipped = tf.clip_by_value(tensor, -largest, largest)
        tensor = tf.where(tf.math.is_finite(tensor), clipped, tensor)
    cast = tf.cast(tensor, spec.dtype)
    if not spec.is_continuous:
        unchanged = tf.equal(tf.cast(cast, tensor.dtype), tensor)
        require(unchanged, f"{name}: expected values that {spec.dtype} can hold.")
    return cast


def to_space(spec: Spec, value: Leaf) -> Leaf:
    """A working-dtype array or tensor in the spec's own dtype, still within bounds."""
    if value.dtype == spec.dtype:
        return value
    is_tensor = tf.is_tensor(value)
    if not spec.is_continuous:
        return tf.cast(value, spec.dtype) if is_tensor else value.astype(spec.dtype)
    # float16 can overflow, and a float64 bound may have no float32 inside it.
    largest = np.finfo(spec.dtype).max
    low, high = np.maximum(spec.low, -largest), np.minimum(spec.high, largest)
    if is_tensor:
        return tf.clip_by_value(tf.cast(value, spec.dtype), low, high)
    return np.minimum(np.maximum(value, low), high).astype(spec.dtype, copy=False)


def as_batch_shape(batch_size: BatchSize) -> list[Size]:
    """A batch size as a shape: `[]` for `None`, `[n]` for a number, or the sizes given."""
    if isinstance(batch_size, (Sequence, tf.TensorShape)):
        return list(batch_size)
    return [] if batch_size is None else [batch_size]


def require_eager_execution() -> None:
    """Refuses TensorFlow 1's graph mode."""
    if compat.is_eager_execution_disabled():
        raise ValueError(
            "tfpolicies needs eager execution. Do not call disable_eager_execution(); for a "
            "Session, load what tfpolicies.export writes."
        )


def _should_trace() -> bool:
    """False inside the caller's own graph, and while they debug with eager functions."""
    return tf.executing_eagerly() and not tf.config.functions_run_eagerly()


def _row_seeds(seed: Seed, call: Call) -> Leaf:
    if tf.executing_eagerly():
        return seeds.row_seeds(seed, call.batch_shape)
    return seeds.row_seed_tensor(seed, tf.cast(call.batch_sizes, tf.int32), call.batch_shape)


def _holds_tensor(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensor, value))
    return tf.is_tensor(value) or isinstance(value, keras.Variable)


def _take_apart(value: Any, outputs: list[tf.Tensor]) -> Builder:
    """Appends the tensors in a value, and returns how to put others in their place."""

    def collect(part: Any) -> Any:
        outputs.append(tf.convert_to_tensor(part))
        return part

    if value is None or isinstance(value, tf.Operation):
        return lambda _: None
    if hasattr(value, "map_parameters"):  # A distribution.
        value.map_parameters(lambda _, parameter: collect(parameter))
        return lambda new: value.map_parameters(lambda *_: next(new))
    parts = tf.nest.flatten(value, expand_composites=True)
    if (len(parts) == 1 and parts[0] is value) or isinstance(value, (tf.Variable, keras.Variable)):
        collect(value)
        return next
    build = builder(parts, lambda part: _take_apart(part, outputs))  # Of a ragged tensor, say.
    return lambda new: tf.nest.pack_sequence_as(value, build(new), expand_composites=True)


def _as_value_error(error: tf.errors.InvalidArgumentError) -> Exception:
    """The `ValueError` that a failed `require` in a graph stands for, else `error`."""
    match = _FAILED_ASSERTION.search(error.message)
    return ValueError(match[1]) if match else error
