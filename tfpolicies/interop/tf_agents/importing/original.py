"""A policy of TF-Agents, live or saved, as the graph of its `action` and the specs around it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tree

from tfpolicies._core import examples
from tfpolicies._core.layout import Layout
from tfpolicies.networks.saver_names import SaverNames, joined
from tfpolicies.specs import Array, Nest, Spec, from_space

LOG_PROB = "info/log_probability"
_FIELDS = ("step_type", "reward", "discount", "observation")


class Original:
    """What an import starts from.

    Args:
        time_step: TF-Agents' specs of a `TimeStep`, or of a `Trajectory`.
        action: Those of the action.
        state: Those of the state.
        by_path: `PolicySaver`'s `use_nest_path_signatures`. Without it, the specs name the tensors.

    Attributes:
        graph_def: The graph.
        weights: The value of each of its nodes that stands for a variable.
        inputs: Its tensor for each input of the signature.
        outputs: Likewise.
        batch_size: The one that it is fixed to, if any.
        has_values: Whether a Q-network chooses the action.
        draws: Whether its clients get a drawn action.
        explores: Whether they sometimes get a uniform one instead.
        info: The names of their replies' further outputs.
    """

    graph_def: Any
    weights: Mapping[str, Array]
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    batch_size: int | None = None
    has_values: bool = False
    draws: bool | None = None  # By default, the graph tells.
    explores: bool = False
    info: Sequence[str] = ()

    def __init__(self, time_step: Any, action: Nest, state: Nest, by_path: bool = True) -> None:
        def named(root: str, nest: Nest) -> list[str]:
            return names(root, nest) if by_path else [each.name for each in tree.flatten(nest)]

        observed = from_space(time_step.observation, "observation")
        self.observation = Layout(tree.map_structure(_as_numbers, observed), "observation")
        self.observation_names = named("0/observation", time_step.observation)
        self.action, self.action_names = Layout(action, "action"), named("action", action)
        self.state_names = list(zip(named("1", state), named("state", state), strict=True))
        self.output_names = {*self.action_names, *(name for _, name in self.state_names)}
        (self.step_type,) = named("0/step_type", time_step.step_type)
        self.specs: dict[str, Spec] = {}
        for root, nest in (
            {f"0/{x}": getattr(time_step, x) for x in _FIELDS} | {"1": state}
        ).items():
            self.specs.update(zip(named(root, nest), Layout(nest, root).specs, strict=True))

    def examples(self, rows: int, random: np.random.Generator) -> dict[str, Array]:
        """Made-up inputs: some all over their spaces, and most at many distances from a centre.

        A network is saturated far from its data, which the specs seldom locate. So the centres
        are zero and the weights of an input's shape, among which is any mean of its statistics.
        """
        spread = examples.spread(Layout(self.specs, "input"), rows + 2, random)
        made = {name: spread[name][2:] for name in self.specs}
        distances = 10 ** random.uniform(-3, 2, rows)
        for name, spec in self.specs.items():
            if spec.is_continuous:
                means = [x for x in self.weights.values() if _is_like(x, spec)]
                centres = random.choice([np.zeros(spec.shape), *means], rows)
                near = centres + (random.normal(size=centres.shape).T * distances).T
                is_near = random.random(rows) < 0.75
                made[name][is_near] = np.clip(near, spec.low, spec.high)[is_near]
        made[self.step_type] = random.integers(3, size=rows).astype(made[self.step_type].dtype)
        return made

    def saver_names(self, state: list[tuple[str, str]]) -> SaverNames:
        """For a policy that keeps these parts of the state."""
        read = {*self.observation_names, self.step_type, *(name for name, _ in state)}
        unread = {name: spec for name, spec in self.specs.items() if name not in read}
        unmatched = [f"returns {', '.join(self.info)}"] if self.info else []
        unmatched += ["explores with uniform actions"] if self.explores else []
        return SaverNames(
            self.observation_names,
            self.action_names,
            state,
            self.step_type,
            unread,
            self.batch_size,
            bool(self.draws),
            " and ".join(unmatched),
        )


def names(root: str, nest: Nest) -> list[str]:
    """What `PolicySaver` calls the leaves of one of TF-Agents' nests."""
    return joined(root, (path for path, _ in tree.flatten_with_path(nest)))


def _is_like(weight: Array, spec: Spec) -> bool:
    is_alike = weight.shape == spec.shape and weight.dtype.kind == "f"
    return is_alike and bool(np.isfinite(weight).all())


def _as_numbers(spec: Spec) -> Spec:
    """Their networks read bounded integers as numbers, where ours would make them one-hot."""
    return Spec(spec.shape, spec.dtype, spec.low, spec.high) if spec.kind == "discrete" else spec
