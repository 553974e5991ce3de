"""The tensors that an export takes and gives, worked out from the policy's specs.

A tensor's name is its keys, joined with `/`. A character that cannot be in a name is written as
its hexadecimal code point between `.x` and `.`, so `joint angle` becomes `joint.x20.angle`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfpolicies._core import examples
from tfpolicies._core.layout import BOUNDS_RULE, Layout
from tfpolicies._system import formats
from tfpolicies.specs import Array, Nest, Path, Spec, from_json, to_json

FORMAT_VERSION = 1
GREEDY, SAMPLE, LOG_PROB = "serving_default", "sample", "log_prob"
# Exports of release 0.1 lack these two.
RESCORE, PROBABILITIES = "rescore", "probabilities"
TEMPERED = "tempered"  # Those of 0.2 lack this one too.
PARTS = ("observation", "action", "state", "info")
VALID = "valid"  # The output that an export has if it marks bad rows.

Arrays: TypeAlias = dict[str, Array]
# An export, opened: it gives a signature's outputs for that signature's inputs.
Runtime: TypeAlias = Callable[[str, Arrays], Arrays]
DtypeOf: TypeAlias = Callable[[Spec], np.dtype[Any]]

# A dot is special only where it could be read as the start of an escape.
_SPECIAL = re.compile(r"[^A-Za-z0-9_.-]|\.(?=x[0-9a-f]*(?:[^A-Za-z0-9_-]|\Z))")
_NOTHING = ".x."


def served_dtype(spec: Spec) -> np.dtype[Any]:
    """The spec's own, widened where TF Serving's REST API has no way to write it."""
    return np.dtype({"float16": "float32", "uint16": "int32"}.get(spec.dtype.name, spec.dtype))


def tensor_names(root: str, paths: Iterable[Path]) -> list[str]:
    """A distinct name under `root` for each path."""
    names, taken = [], set()
    for path in paths:
        name = "/".join([root, *(_escape(str(key)) for key in path)])
        while _as_argument(name) in taken:
            name += _NOTHING
        taken.add(_as_argument(name))
        names.append(name)
    return names


def _escape(key: str) -> str:
    return _SPECIAL.sub(lambda match: f".x{ord(match[0]):x}.", key) or _NOTHING


def _as_argument(name: str) -> str:
    """TensorFlow makes a Python argument of each input, so it cannot tell `a/b` from `a_b`."""
    return re.sub(r"\W", "_", name)


class Row(NamedTuple):
    """A signature's tensor, less the batch axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Signature(NamedTuple):
    """One function of an export."""

    inputs: dict[str, Row]
    outputs: dict[str, Row]


def chances_of(action: str) -> str:
    """An output of `probabilities`: that for `action/tool` is `probabilities/tool`."""
    return PROBABILITIES + action.removeprefix("action")


class Part(Layout):
    """A nest as named tensors. Leaves that hold no numbers get none: JSON loses their shape."""

    def __init__(self, space: Any, name: str, dtype_of: DtypeOf = served_dtype) -> None:
        super().__init__(space, name)
        self._tensor_names = tensor_names(name, self.paths)
        self.rows = {
            key: Row(spec.shape, dtype_of(spec))
            for key, spec in zip(self._tensor_names, self.specs)
            if spec.size
        }
        self.tensor_specs: dict[str, Spec] = self.by_name(self.specs)

    def by_name(self, leaves: list[Any]) -> dict[str, Any]:
        """The leaves that travel, under their tensors' names."""
        return {key: leaf for key, leaf in zip(self._tensor_names, leaves) if key in self.rows}

    def named(self, nest: Nest) -> dict[str, Any]:
        """`by_name` for a nest."""
        return self.by_name(self.flatten(nest))

    def cast(self, nest: Nest) -> Arrays:
        """`named` for a nest of arrays, in the tensors' dtypes."""
        return {name: x.astype(self.rows[name].dtype) for name, x in self.named(nest).items()}

    def gather(self, tensors: Mapping[str, Any], convert: Callable[[Spec, Any], Any]) -> Nest:
        """The nest of `convert(spec, tensor)`, with `None` for a leaf that has no tensor."""
        return self.unflatten(map(convert, self.specs, map(tensors.get, self._tensor_names)))


class Mask(NamedTuple):
    """The tensors that hold one action's mask.

    Attributes:
        tensors: Their names. A row of the mask is their rows, flattened and joined.
        starts: Where the choices of each element of the action start in that row.
        stops: Where they stop. Each element needs one choice that is not zero.
    """

    tensors: list[str]
    starts: list[int]
    stops: list[int]

    def empty(self, inputs: Arrays) -> Array:
        """Bool `[N, elements]`: true where the mask allows nothing."""
        parts = [inputs[name].reshape(len(inputs[name]), -1) for name in self.tensors]
        allowed = np.concatenate([np.zeros((len(parts[0]), 1), bool), *parts], 1) != 0
        before = allowed.cumsum(1)
        return before[:, self.stops] == before[:, self.starts]


class Rules(NamedTuple):
    """What each row of the observation must satisfy, so that a client can tell before it sends.

    A server that batches runs several clients' rows together, and one bad row fails them all.

    Attributes:
        values: The tensors whose floats must be finite, or whose categories must exist.
        masks: The masks that must allow something.
        bounds: The tensors that hold an action's bounds, and the spec of that action. A row needs
            a pair of bounds that leaves it a value.
    """

    values: list[str]
    masks: list[Mask]
    bounds: dict[str, Spec]

    @classmethod
    def usual(cls, specs: Mapping[str, Spec]) -> Rules:
        """What follows from the specs alone, which do not say what is a mask."""
        values = [
            name
            for name, spec in specs.items()
            if spec.is_continuous or (spec.kind != "box" and spec.dtype != bool)
        ]
        return cls(values, [], {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any], specs: Mapping[str, Spec]) -> Rules:
        """Reverses `to_json`; raises unless the rules fit the tensors' specs."""
        masks = [Mask(**mask) for mask in data["masks"]]
        bounds = {name: from_json(action) for name, action in data.get("bounds", {}).items()}
        rules = cls(list(data["values"]), masks, bounds)
        if unknown := {*rules.values, *rules.bounds} - set(specs):
            raise KeyError(min(unknown))
        for name, action in rules.bounds.items():
            if not action.size or specs[name].size % (2 * action.size):
                raise ValueError(f"{name} cannot hold bounds for {action}")
        for mask in rules.masks:
            size = sum(specs[name].size for name in mask.tensors)
            if not all(0 <= a < b <= size for a, b in zip(mask.starts, mask.stops, strict=True)):
                raise ValueError(f"the mask in {mask.tensors} has only {size} places")
        return rules

    def to_json(self) -> dict[str, Any]:
        """The rules as dicts and lists."""
        return {
            "values": self.values,
            "masks": [mask._asdict() for mask in self.masks],
            "bounds": {name: to_json(action) for name, action in self.bounds.items()},
        }

    def require(self, inputs: Arrays, observation: Part) -> None:
        """Raises `ValueError` as the graph would, if a row of a signature's inputs breaks them."""
        specs, labels = observation.tensor_specs, observation.by_name(observation.names)
        for name in self.values:
            rows, spec = inputs[name], specs[name]
            if spec.is_continuous:
                if not np.isfinite(rows).all():
                    raise ValueError(
                        f"{labels[name]}: expected finite numbers, got NaN or infinity."
                    )
            elif (rows < spec.low).any() or (rows > spec.high).any():
                raise ValueError(
                    f"{labels[name]}: expected values from {spec.low.min()} to "
                    f"{spec.high.max()}, within {spec}."
                )
        for mask in self.masks:
            if mask.empty(inputs).any():
                label = ", ".join(labels[name] for name in mask.tensors)
                raise ValueError(f"{label}: a row allows no action; each needs at least one.")
        for name, action in self.bounds.items():
            pairs = inputs[name].reshape(-1, specs[name].size // (2 * action.size), 2, action.size)
            low = np.maximum(pairs[:, :, 0], action.low.ravel()).astype(np.float32)
            high = np.minimum(pairs[:, :, 1], action.high.ravel()).astype(np.float32)
            if np.all(np.any(low > high, axis=2), axis=1).any():
                label = BOUNDS_RULE.format(labels[name])
                raise ValueError(f"{label}: a row allows no action; each needs at least one.")


class Interface:
    """The specs of an exported policy, and the signatures that follow from them.

    Attributes:
        signatures: By name. A format may change its own.
        rules: What the export requires of an observation's values.
        marks_bad_rows: Whether it marks a row that breaks them, and does not fail.
        choices: The action tensors that `probabilities` describes, or `None` for an export that
            has only the first three signatures.
        has_entropy: Whether `tempered` gives the entropy, or `None` for an export without it.
    """

    def __init__(
        self,
        observation: Nest,
        action: Nest,
        state: Nest,
        info: Nest,
        marks_bad_rows: bool = False,
        dtype_of: DtypeOf = served_dtype,
    ) -> None:
        self.observation = Part(observation, "observation", dtype_of)
        self.action = Part(action, "action", dtype_of)
        self.state = Part(state, "state", dtype_of)
        self.info = Part(info, "info", dtype_of)
        for part in (self.observation, self.action):
            if not part.rows:
                raise ValueError(f"An export needs an {part.name} that holds at least one number.")
        self.has_state = bool(self.state.rows)
        self.rules = Rules.usual(self.observation.tensor_specs)
        self.marks_bad_rows = marks_bad_rows
        self.choices: list[str] | None = None
        self.has_entropy: bool | None = None

        first = {"first": Row((), np.dtype(bool))} if self.has_state else {}
        given = {**self.observation.rows, **self.state.rows, **first}
        acted = {**self.action.rows, **self.state.rows}
        # A policy that works in float64 gives its log-prob in that instead.
        score = {"log_prob": Row((), np.dtype(np.float32))}
        self.signatures = {
            GREEDY: Signature(given, acted),
            SAMPLE: Signature(
                {**given, "seed": Row((2,), np.dtype(np.int64))},
                {**acted, **score, **self.info.rows},
            ),
            LOG_PROB: Signature({**given, **self.action.rows}, {**score, **self.state.rows}),
        }
        if marks_bad_rows:
            for signature in self.signatures.values():
                signature.outputs[VALID] = Row((), np.dtype(bool))

    def add_scoring(self, choices: Collection[str]) -> None:
        """Adds `rescore` and, if any of these action tensors are given, `probabilities`."""
        self.choices = list(choices)
        given, scored = self.signatures[GREEDY].inputs, self.signatures[LOG_PROB]
        outputs = {VALID: scored.outputs[VALID]} if self.marks_bad_rows else {}
        score = {**outputs, "log_prob": scored.outputs["log_prob"]}
        self.signatures[RESCORE] = Signature({**scored.inputs, **self.info.rows}, score)
        for name in choices:
            spec = self.action.tensor_specs[name]
            count = int((spec.high.astype(np.int64) - spec.low.astype(np.int64)).max()) + 1
            outputs[chances_of(name)] = Row((*spec.shape, count), np.dtype(np.float32))
        if choices:
            self.signatures[PROBABILITIES] = Signature(given, outputs)

    def add_tempered(self, has_entropy: bool) -> None:
        """Adds `tempered`, which is `sample` with a temperature for each row."""
        self.has_entropy, number = has_entropy, Row((), np.dtype(np.float32))
        inputs, outputs = self.signatures[SAMPLE]
        entropy = {"entropy": number} if has_entropy else {}
        self.signatures[TEMPERED] = Signature(inputs | {"temperature": number}, outputs | entropy)

    def example(self, batch_size: int) -> Arrays:
        """Valid inputs of `tempered` at an episode's start. The same call gives the same ones.

        Several rows vary; a lone one is all ones, which is short enough to show in a request.
        """
        random = np.random.default_rng(0) if batch_size > 1 else None
        made_up = examples.example(self.observation, [batch_size], random)
        return {
            **self.observation.cast(self.with_valid_bounds(made_up)),
            **self.state.cast(self.state.zeros([batch_size])),
            "first": np.ones(batch_size, bool),
            "seed": np.arange(2 * batch_size, dtype=np.int64).reshape(batch_size, 2),
            "temperature": np.linspace(1, 0.5, batch_size, dtype=np.float32),
        }

    def with_valid_bounds(self, observations: Nest) -> Nest:
        """Made-up observations, changed so that each pair of bounds leaves its action a value."""
        paths = self.observation.by_name(self.observation.paths)
        bounded = {paths[name]: action for name, action in self.rules.bounds.items()}
        return examples.with_valid_bounds(self.observation, observations, bounded)

    def inputs_of(self, signature: str, arrays: Arrays) -> Arrays:
        """Those of `arrays` that a signature takes."""
        return {name: arrays[name] for name in self.signatures[signature].inputs}

    def to_json(self) -> str:
        """The manifest: the format version, the specs and the rules."""
        nests = {part: to_json(getattr(self, part).nest) for part in PARTS}
        # Readers ignore the keys that they do not know, so adding one needs no new version.
        added: dict[str, Any] = {
            "rules": self.rules.to_json(),
            "marks_bad_rows": self.marks_bad_rows,
        }
        added |= {} if self.choices is None else {"choices": self.choices}
        added |= {} if self.has_entropy is None else {"has_entropy": self.has_entropy}
        manifest = {formats.VERSION_KEY: FORMAT_VERSION, **nests, **added}
        return json.dumps(manifest, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Interface:
        """Reads a manifest; `source` is what errors call the export."""
        with formats.reading(source, "is corrupt: cannot read its specs", repr):
            data = json.loads(text)
            formats.check_version(data[formats.VERSION_KEY], FORMAT_VERSION, source)
            observation, action, state, info = (from_json(data[part]) for part in PARTS)
            found = cls(observation, action, state, info, bool(data.get("marks_bad_rows")))
            if "rules" in data:
                found.rules = Rules.from_json(data["rules"], found.observation.tensor_specs)
            if "choices" in data:
                found.add_scoring(data["choices"])
            if "has_entropy" in data:
                found.add_tempered(bool(data["has_entropy"]))
            return found
