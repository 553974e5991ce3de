"""A policy's step from named tensors to named tensors, which every kind of export holds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
import tree
from absl import logging

from tfpolicies._core import calls, layout, portable, substitution
from tfpolicies._core.calls import Unpacked
from tfpolicies._core.choices import counts
from tfpolicies._core.rows import reset_state, select_rows, shape_of
from tfpolicies._math import seeds, special
from tfpolicies._system import compat
from tfpolicies.distributions import Categorical, Distribution
from tfpolicies.distributions.categorical import is_ranking
from tfpolicies.distributions.dependent import Conditional, Dependent
from tfpolicies.distributions.explored import Explored
from tfpolicies.networks.normalizer import Normalizer, is_bookkeeping
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.runtimes.interface import (
    LOG_PROB,
    PARTS,
    PROBABILITIES,
    RESCORE,
    SAMPLE,
    TEMPERED,
    VALID,
    DtypeOf,
    Interface,
    Mask,
    Part,
    Row,
    Rules,
    chances_of,
    served_dtype,
)
from tfpolicies.specs import Nest, Path, Spec

Tensors: TypeAlias = dict[str, tf.Tensor]
Function: TypeAlias = Callable[[Tensors], Tensors]

_LARGEST_CONSTANT = 1024  # Each signature of a SavedModel holds a copy.


class NamedStep:
    """Computes each signature of an export from the policy's pure methods.

    Args:
        policy: The policy.
        for_server: Whether it is for a SavedModel, which has the spaces' dtypes, keeps its weights
            in variables and refuses a bad row. A converter gets working dtypes and constant
            weights, and a bad row gets NaN in its action and its log-prob.
        marks_bad_rows: Whether to return `valid` in place of refusing.
    """

    def __init__(self, policy: Policy, for_server: bool, marks_bad_rows: bool = False) -> None:
        dtype_of = served_dtype if for_server else layout.working_dtype
        self.policy, self.interface = policy, describe(policy, marks_bad_rows, dtype_of)
        self._for_server = for_server
        for weight in policy.weights:
            refuse_nan(weight, weight.path)

    def __call__(self, signature: str, inputs: Mapping[str, Any]) -> Tensors:
        """A signature's outputs, from the live weights."""
        given, wanted = self._unpack(inputs), self.interface.signatures[signature].outputs
        with portable.operations(self.policy):
            if signature == PROBABILITIES:
                outputs = self._probabilities(given)
            elif signature in (LOG_PROB, RESCORE):
                outputs = self._score(given, inputs, has_info=signature == RESCORE)
            else:
                noise = self._noise(given, inputs, signature in (SAMPLE, TEMPERED))
                outputs = self._step(given, noise, "entropy" in wanted)
        if self.interface.marks_bad_rows:
            outputs = self._marked(outputs, given, inputs)
        elif self._for_server:
            given.checks.require()
        return {name: outputs[name] for name in wanted}

    def trace(
        self,
        signature: str,
        batch_size: int | None,
        function: Function | None = None,
        fed: Mapping[str, keras.Variable] | None = None,
        rows: Mapping[str, Row] | None = None,
    ) -> compat.Concrete:
        """The graph to write: the signature's own, or that of a `function` which calls it.

        The weights in `fed` are further inputs of those names, in place of constants. `rows`
        are the function's inputs, if they are not the signature's.
        """
        constants = _statistics(self.policy) if self._for_server else step_weights(self.policy)
        names = {id(weight): name for name, weight in (fed or {}).items()}
        own = {id(weight): weight.numpy() for weight in constants if id(weight) not in names}

        def with_constants(inputs: Tensors) -> Tensors:
            values = [inputs.pop(names[id(x)]) if id(x) in names else own[id(x)] for x in constants]
            with substitution.with_weights(constants, values):
                return (function or functools.partial(self, signature))(inputs)

        rows = rows or self.interface.signatures[signature].inputs
        specs = {name: tf.TensorSpec((batch_size, *x.shape), x.dtype) for name, x in rows.items()}
        specs |= {name: tf.TensorSpec(x.shape, x.dtype) for name, x in (fed or {}).items()}
        return trace(signature, with_constants, specs, for_converter=not self._for_server)

    def find_rules(self) -> Rules:
        """The rules that the policy holds its observations to, for clients that have no graph.

        A mask counts only if an empty one is refused, since a wrapper may repair it.
        """
        interface, specs = self.interface, self.interface.observation.tensor_specs

        def refuses_empty(mask: Mask) -> bool:
            inputs = interface.example(1)
            given = self._unpack(inputs | {x: np.zeros_like(inputs[x]) for x in mask.tensors})
            try:
                self.policy.pure_step(given.rows, None)
                given.checks.require()
            except (ValueError, tf.errors.InvalidArgumentError):
                return True
            return False

        values = [name for name in Rules.usual(specs).values if _can_be_bad(specs[name])]
        masks = list(filter(refuses_empty, _possible_masks(self.policy, interface)))
        return Rules(values, masks, interface.rules.bounds)

    def _unpack(self, inputs: Mapping[str, Any]) -> Unpacked:
        interface, caller = self.interface, self.policy.caller

        def fill(spec: Spec, leaf: tf.Tensor | None) -> tf.Tensor:
            if leaf is not None:
                return leaf
            size = shape_of(next(iter(inputs.values())))[0]
            return tf.zeros([size, *spec.shape], layout.working_dtype(spec))

        nests = {
            part.name: part.gather(inputs, fill)
            for part in (interface.action, interface.state, interface.info)
            if not inputs.keys().isdisjoint(part.rows)
        }
        observations = interface.observation.gather(inputs, fill)
        nests |= {name: inputs.get(name) for name in ("first", "seed", "temperature")}
        return caller.unpack(caller.read(observations, **nests), mend=interface.marks_bad_rows)

    def _noise(self, given: Unpacked, inputs: Mapping[str, Any], draws: bool) -> tf.Tensor | None:
        if "noise" in inputs:
            return tf.convert_to_tensor(inputs["noise"])
        size = self.policy.noise_size if draws else 0
        if size and self._for_server and "seed" in inputs and not tf.executing_eagerly():
            return _seeded_noise(size)(given.arguments["seed"])
        return given.noise(size)

    def _step(self, given: Unpacked, noise: tf.Tensor | None, entropy: bool = False) -> Tensors:
        step = given.step(self.policy.pure_step, noise)
        outputs: Tensors = {}
        if entropy:  # With the step's info, it is that under the latent that was drawn.
            distribution, _ = self.policy.pure_distribution(given.rows._replace(info=step.info))
            outputs["entropy"] = tf.cast(distribution.entropy(), tf.float32)
        for part in (self.interface.action, self.interface.state, self.interface.info):
            outputs |= self._named(part, getattr(step, part.name))
        return {**outputs, "log_prob": _as_log_prob(step.log_prob)}

    def _score(self, given: Unpacked, inputs: Mapping[str, Any], has_info: bool) -> Tensors:
        # Scoring draws nothing, so the state moves on as it does in a greedy step.
        needs_greedy = not has_info and (self.interface.has_state or self.policy.needs_info)
        greedy = self._step(given, None) if needs_greedy else {}
        if has_info or not self.policy.needs_info:
            scores = self.policy.pure_distribution(given.rows)[0].score(given.arguments["action"])
            return {**greedy, "log_prob": _as_log_prob(given.mark_invalid(scores))}
        # With no info, only the greedy action's latent is known. Clients score that step so.
        for name in self.interface.action.rows:
            given.checks.add(
                _is_near(tf.convert_to_tensor(inputs[name]), greedy[name]),
                f"{name}: only a greedy action has a log-prob without the latent that it was drawn "
                "under. Pass the info of its step, which the signature rescore takes.",
            )
        return greedy

    def _probabilities(self, given: Unpacked) -> Tensors:
        distribution, _ = self.policy.pure_distribution(given.rows)
        leaves = self.interface.action.by_name(distribution.leaves())
        return {chances_of(x): leaves[x].probs_parameter() for x in self.interface.choices or ()}

    def _named(self, part: Part, nest: Nest) -> Tensors:
        nest = part.map(calls.to_space, nest) if self._for_server else nest
        return {name: tf.cast(x, part.rows[name].dtype) for name, x in part.named(nest).items()}

    def _marked(self, outputs: Tensors, given: Unpacked, inputs: Mapping[str, Any]) -> Tensors:
        """With the output `valid`. Where that is false, floats are NaN and the state stays."""
        valid = given.checks.passed()
        valid = tf.ones(given.batch_shape, tf.bool) if valid is None else valid
        for name, output in outputs.items():
            if name in self.interface.state.rows:
                before = reset_state(inputs["first"], tf.convert_to_tensor(inputs[name]))
                outputs[name] = select_rows(valid, output, before)
            elif output.dtype.is_floating:
                outputs[name] = select_rows(valid, output, tf.constant(np.nan, output.dtype))
        return {**outputs, VALID: valid}


def describe(
    policy: Policy, marks_bad_rows: bool = False, dtype_of: DtypeOf = served_dtype
) -> Interface:
    """The policy's interface, with the first three signatures and the rules for its bounds."""
    require_policy(policy, "policy")
    observation, action, state, info = (getattr(policy, f"{part}_spec") for part in PARTS)
    interface = Interface(observation, action, state, info, marks_bad_rows, dtype_of)
    part, bounded = interface.observation, policy.caller.bounded
    for name, path in part.by_name(part.paths).items():
        if path in bounded:
            interface.rules.bounds[name] = bounded[path]
    return interface


def trace(
    name: str, function: Function, specs: Mapping[str, tf.TensorSpec], for_converter: bool
) -> compat.Concrete:
    """The graph of a function of named tensors. A converter gets special functions spelled out."""

    def signature(*leaves: tf.Tensor) -> Tensors:
        with special.tracing_for_litert() if for_converter else contextlib.nullcontext():
            return function(dict(zip(specs, leaves, strict=True)))

    signature.__name__ = name  # LiteRT's converter names each signature after its function.
    with without_name_warnings():
        return calls.trace(signature, [tf.TensorSpec.from_spec(specs[x], x) for x in specs])


@contextlib.contextmanager
def without_name_warnings() -> Iterator[None]:
    """TensorFlow warns that it renames inputs such as `observation/goal`. Signatures keep them."""
    logger = logging.get_absl_logger()
    is_news = lambda record: "not a valid tf.function parameter name" not in str(record.msg)
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def step_weights(policy: Policy) -> list[keras.Variable]:
    """The weights that a step can read."""
    return [weight for weight in policy.weights if not is_bookkeeping(weight)]


def refuse_nan(variable: keras.Variable | tf.Variable, name: str) -> None:
    """Raises `ValueError` if it holds NaN, which a few example rows might not show."""
    if np.isnan(variable.numpy()).any():
        raise ValueError(f"The policy's weight {name} holds NaN; it has diverged.")


def choices(policy: Policy, interface: Interface) -> list[str]:
    """The action tensors whose probabilities follow from the observation and the state alone."""
    part = interface.action
    if all(spec.is_continuous for spec in part.specs) or policy.traits().has_latent:
        return []
    example, paths = policy.traits().example, part.by_name(part.paths)
    dependent = {*policy.parent_paths, *_conditional_paths(example)}
    return [
        name
        for name, leaf in part.by_name(example.leaves()).items()
        if isinstance(leaf, Categorical) and paths[name] not in dependent
    ]


def has_entropy(policy: Policy) -> bool:
    """A user's own distribution may lack one."""
    try:
        return isinstance(policy.traits().example.entropy(), tf.Tensor)
    except NotImplementedError:
        return False


@functools.lru_cache(maxsize=16)
def _seeded_noise(size: int) -> compat.Concrete:
    """One graph for all signatures, since it has more operations than a small policy has."""
    return calls.trace(lambda rows: seeds.normal(rows, size), [tf.TensorSpec([None, 2], tf.int64)])


def _conditional_paths(distribution: Distribution) -> list[Path]:
    """The leaves that wait for others. A child's table can tie two leaves that have no parents."""
    if isinstance(distribution, Explored):
        distribution = distribution.base
    if not isinstance(distribution, Dependent):
        return []
    parts = tree.flatten_with_path(distribution.parts)
    return [path for path, part in parts if isinstance(part, Conditional)]


def _statistics(policy: Policy) -> list[keras.Variable]:
    """Those of small leaves, which go into a SavedModel's graphs as constants.

    Each leaf has several, and a variable takes far longer than a constant to trace, save and load.
    """
    layers = compat.all_layers(policy)
    small = [x for x in layers if isinstance(x, Normalizer) and x.size <= _LARGEST_CONSTANT]
    return [weight for each in small for weight in each.weights if not is_bookkeeping(weight)]


def _is_near(rows: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """bool `[N]`. Floats may differ as much as they do from one batch to another."""
    if rows.dtype.is_floating:
        same = tf.abs(rows - wanted) <= 1e-4 * (1 + tf.abs(wanted))
    else:
        same = tf.equal(rows, wanted)
    return tf.reduce_all(same, list(range(1, same.shape.rank)))


def _as_log_prob(scores: tf.Tensor) -> tf.Tensor:
    return scores if scores.dtype == tf.float64 else tf.cast(scores, tf.float32)


def _can_be_bad(spec: Spec) -> bool:
    """Whether its dtype can hold a value that the spec rules out."""
    if spec.is_continuous:
        return True
    limits = np.iinfo(spec.dtype)
    return bool(spec.high.min() < limits.max or spec.low.max() > limits.min)


def _possible_masks(policy: Policy, interface: Interface) -> Iterator[Mask]:
    part = interface.observation
    actions = dict(zip(interface.action.paths, interface.action.specs))
    restricted = policy.mask_paths
    by_action: dict[Path, list[str]] = {}
    for name, path in part.by_name(part.paths).items():
        target = restricted.get(path)
        if target is not None and target in actions:
            by_action.setdefault(target, []).append(name)
        elif path in restricted:  # It masks something else, such as a latent.
            spec = part.tensor_specs[name]
            width = spec.shape[-1] if spec.shape else 1
            starts = np.arange(0, spec.size, width)
            yield Mask([name], starts.tolist(), (starts + width).tolist())
    leaves = dict(zip(interface.action.paths, policy.traits().example.leaves()))
    for path, names in by_action.items():
        if actions[path].is_continuous or is_ranking(leaves[path]):  # No mask for each element.
            continue
        sizes = counts(actions[path]).reshape(-1)
        size = sum(part.tensor_specs[name].size for name in names)
        if size == sizes.sum():
            starts = sizes.cumsum() - sizes
        elif size == sizes.size * sizes.max():  # Padded to a rectangle.
            starts = np.arange(sizes.size) * sizes.max()
        else:  # One flag for each element, which can always be left unset.
            continue
        yield Mask(names, starts.tolist(), (starts + sizes).tolist())
