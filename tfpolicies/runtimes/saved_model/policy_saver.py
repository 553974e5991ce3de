"""The signatures that TF-Agents' `PolicySaver` writes, on top of our own."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfpolicies._system import compat
from tfpolicies._system.compat import Concrete
from tfpolicies.networks.saver_names import ACTION, INITIAL_STATE, SaverNames, joined
from tfpolicies.policies.policy import Policy
from tfpolicies.runtimes.interface import GREEDY, SAMPLE, Arrays, Interface, Row, Runtime
from tfpolicies.runtimes.step import Function, NamedStep, Tensors, trace
from tfpolicies.runtimes.verify import BATCH_SIZE, require_close
from tfpolicies.specs import Spec

_FIRST, _MID = 0, 1  # TF-Agents' step types.


class Signatures:
    """`action` and `get_initial_state`. An imported policy keeps the names that it came with."""

    def __init__(self, policy: Policy) -> None:
        # It never marks bad rows, since these clients would not read the mark.
        self._step = NamedStep(policy, for_server=True)
        if cause := refusal(policy):
            raise ValueError(f"tf_agents_signatures: {cause}")
        interface = self._step.interface
        self._names = names = _names(policy, interface)
        state = interface.state.by_name(list(names.state))
        # Their name for each of our tensors.
        self._inputs = interface.observation.by_name(list(names.observation))
        self._inputs |= {ours: theirs for ours, (theirs, _) in state.items()}
        self._state = {ours: theirs for ours, (_, theirs) in state.items()}
        self._outputs = interface.action.by_name(list(names.action)) | self._state

    def trace(self, check_shapes: Function) -> dict[str, Concrete]:
        """Both graphs, by name."""
        names, ours = self._names, self._step.interface.signatures[GREEDY]

        def act(inputs: Tensors) -> Tensors:
            given = {name: inputs[theirs] for name, theirs in self._inputs.items()}
            given |= {"first": tf.equal(inputs[names.step_type], _FIRST)} if self._state else {}
            outputs = self._step(SAMPLE if names.draws else GREEDY, check_shapes(given))
            return {
                theirs: tf.ensure_shape(outputs[name], (None, *ours.outputs[name].shape))
                for name, theirs in self._outputs.items()
            }

        def start(inputs: Tensors) -> Tensors:
            size, rows = inputs.get("batch_size", names.batch_size), ours.outputs
            zeros = {x: tf.zeros([size, *rows[x].shape], rows[x].dtype) for x in self._state}
            return {self._inputs[name].removeprefix("1/"): each for name, each in zeros.items()}

        rows = {theirs: ours.inputs[name] for name, theirs in self._inputs.items()}
        rows |= {name: Row(spec.shape, spec.dtype) for name, spec in names.unread.items()}
        rows[names.step_type] = Row((), np.dtype(np.int32))
        size = {} if names.batch_size else {"batch_size": tf.TensorSpec((), tf.int32)}
        return {
            ACTION: self._step.trace(ACTION, None, act, rows=rows),
            INITIAL_STATE: trace(INITIAL_STATE, start, size, for_converter=False),
        }

    def verify(self, run: Runtime) -> dict[str, Arrays]:
        """Raises unless `action` gives the greedy step, but for draws. Returns a warm-up call."""
        interface, names = self._step.interface, self._names
        ours = interface.inputs_of(GREEDY, interface.example(BATCH_SIZE))
        is_first = np.arange(BATCH_SIZE) == 1
        if self._state:
            used = run(GREEDY, ours)
            ours |= {name: used[name] for name in self._state} | {"first": is_first}
        request = {theirs: ours[name] for name, theirs in self._inputs.items()}
        request |= {x: np.zeros((BATCH_SIZE, *y.shape), y.dtype) for x, y in names.unread.items()}
        request[names.step_type] = np.where(is_first, _FIRST, _MID).astype(np.int32)
        reply, fixed = run(ACTION, request), self._state if names.draws else self._outputs
        got = {name: reply[theirs] for name, theirs in fixed.items()}
        require_close(got, run(GREEDY, ours), f"The export's {ACTION} differs from {GREEDY}")
        return {ACTION: {name: rows[:1] for name, rows in request.items()}}


def refusal(policy: Policy) -> str | None:
    """Why the clients of an imported policy's original would get other replies, if they would."""
    for layer in compat.all_layers(policy):
        if isinstance(layer, SaverNames) and layer.unmatched:
            return (
                f"The original's {ACTION} {layer.unmatched}, which ours cannot. Move its clients "
                f"to the signature {SAMPLE}, or import the agent's evaluation policy."
            )
    return None


def _names(policy: Policy, interface: Interface) -> SaverNames:
    """Those of an import, unless a wrapper has changed its tensors; else `PolicySaver`'s usual."""
    parts = interface.observation, interface.action, interface.state
    for layer in compat.all_layers(policy):
        if isinstance(layer, SaverNames):
            kept = layer.observation, layer.action, layer.state
            if all(len(names) == len(part.paths) for names, part in zip(kept, parts, strict=True)):
                return layer
    state = interface.state.paths
    return SaverNames(
        joined("0/observation", interface.observation.paths),
        joined("action", interface.action.paths),
        list(zip(joined("1", state), joined("state", state), strict=True)),
        "0/step_type",
        {"0/reward": Spec(), "0/discount": Spec()},
    )
