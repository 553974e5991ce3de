"""The tensors that an export takes and gives, worked out from the policy's specs."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tfpolicies import specs
from tfpolicies._core.layout import Layout
from tfpolicies.runtimes import names
from tfpolicies.runtimes.rules import Rules
from tfpolicies.specs import Nest, Spec

FORMAT_VERSION = 1
GREEDY, SAMPLE, LOG_PROB = "serving_default", "sample", "log_prob"
# Exports of release 0.1 lack these two.
RESCORE, PROBABILITIES = "rescore", "probabilities"
PARTS = ("observation", "action", "state", "info")
VALID = "valid"  # The output that an export has if it marks bad rows.

Arrays: TypeAlias = dict[str, npt.NDArray[Any]]

# TF Serving's REST API has no way to write these, so they travel widened.
_WIDER = {"float16": "float32", "uint16": "int32"}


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

    def __init__(self, space: Any, name: str) -> None:
        super().__init__(space, name)
        self._tensor_names = names.tensor_names(name, self.paths)
        self.rows = {
            key: Row(spec.shape, np.dtype(_WIDER.get(spec.dtype.name, spec.dtype)))
            for key, spec in zip(self._tensor_names, self.specs)
            if spec.size
        }
        self.tensor_specs: dict[str, Spec] = self.by_name(self.specs)

    def by_name(self, leaves: list[Any]) -> dict[str, Any]:
        """The leaves that travel, under their tensors' names."""
        return {key: leaf for key, leaf in zip(self._tensor_names, leaves) if key in self.rows}

    def gather(self, tensors: Mapping[str, Any], convert: Callable[[Spec, Any], Any]) -> Nest:
        """The nest of `convert(spec, tensor)`, with `None` for a leaf that has no tensor."""
        return self.unflatten(map(convert, self.specs, map(tensors.get, self._tensor_names)))


class Interface:
    """The specs of an exported policy, and the signatures that follow from them.

    Attributes:
        rules: What the export requires of an observation's values.
        marks_bad_rows: Whether it marks a row that breaks them, and does not fail.
        choices: The action tensors that `probabilities` describes, or `None` for an export that
            has only the first three signatures.
    """

    def __init__(
        self, observation: Nest, action: Nest, state: Nest, info: Nest, marks_bad_rows: bool = False
    ) -> None:
        self.observation = Part(observation, "observation")
        self.action = Part(action, "action")
        self.state = Part(state, "state")
        self.info = Part(info, "info")
        for part in (self.observation, self.action):
            if not part.rows:
                raise ValueError(f"An export needs an {part.name} that holds at least one number.")
        self.has_state = bool(self.state.rows)
        self.rules = Rules.usual(self.observation.tensor_specs)
        self.marks_bad_rows = marks_bad_rows
        self.choices: list[str] | None = None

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

    def require_valid(self, inputs: Arrays) -> None:
        """Raises `ValueError` if a row of a signature's inputs breaks the rules."""
        part = self.observation
        self.rules.require(inputs, part.tensor_specs, part.by_name(part.names))

    def to_json(self) -> str:
        """The manifest: the format version, the specs and the rules."""
        nests = {part: specs.to_json(getattr(self, part).nest) for part in PARTS}
        # Readers ignore the keys that they do not know, so adding one needs no new version.
        added: dict[str, Any] = {
            "rules": self.rules.to_json(),
            "marks_bad_rows": self.marks_bad_rows,
        }
        added |= {} if self.choices is None else {"choices": self.choices}
        manifest = {"format_version": FORMAT_VERSION, **nests, **added}
        return json.dumps(manifest, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Interface:
        """Reads a manifest; `source` is what errors call the export."""
        try:
            data = json.loads(text)
            version = data["format_version"]
            if version == FORMAT_VERSION:
                observation, action, state, info = (specs.from_json(data[part]) for part in PARTS)
                found = cls(observation, action, state, info, bool(data.get("marks_bad_rows")))
                if "rules" in data:
                    found.rules = Rules.from_json(data["rules"], found.observation.tensor_specs)
                if "choices" in data:
                    found.add_scoring(data["choices"])
                return found
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"{source} is corrupt: cannot read its specs ({error!r}).") from None
        if not isinstance(version, int) or version < FORMAT_VERSION:
            raise ValueError(f"{source} is corrupt: its format version is {version!r}.")
        raise ValueError(
            f"{source} is from a newer tfpolicies: it has format version {version}, and this "
            f"one reads up to {FORMAT_VERSION}. Upgrade tfpolicies."
        )
