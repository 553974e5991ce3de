"""Describes a policy: as a table of its parts, or in one line."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras

from tfpolicies._core.layout import path_name
from tfpolicies._system import compat
from tfpolicies.networks import MLP, Recurrent
from tfpolicies.networks.trunk import Trunk
from tfpolicies.specs import Path, Spec

Policy: TypeAlias = keras.Layer  # The class itself imports this module.

_COLUMNS = ("Part", "Shape", "What", "Trainable", "Frozen")
_INDENT = "  "
# Beyond these, one line counts the leaves of each kind, and then the kinds.
_MOST_NAMED, _MOST_CHARACTERS = 4, 80


class Network(NamedTuple):
    """What a policy that is made of no others tells a summary.

    Attributes:
        trunk: Its encoder and torso, if it has any.
        heads: By the index of each action leaf that has them, its head and then any other layers.
        is_complete: Whether the policy reads no more of the observation than the trunk does.
    """

    trunk: Trunk | None = None
    heads: Mapping[int, Sequence[keras.Layer]] = {}
    is_complete: bool = False


class _Part(NamedTuple):
    name: str
    shape: str = ""
    what: str = ""
    layers: Sequence[keras.Layer] = ()


def table(policy: Policy) -> list[str]:
    """The lines of `Policy.summary`. A shared weight counts at the first part that holds it."""
    trainable = set(map(id, policy.trainable_weights))
    sizes = {id(each): math.prod(each.shape) for each in policy.weights}

    def counts(weights: set[int]) -> list[int]:
        return [
            sum(map(sizes.__getitem__, each)) for each in (weights & trainable, weights - trainable)
        ]

    rows, left = [], set(sizes)
    for name, shape, what, layers in [*_parts(policy), *_state(policy)]:
        own = left & {id(weight) for layer in layers for weight in layer.weights}
        left -= own
        rows.append((name, shape, what, *(f"{n:,}" if n else "" for n in counts(own))))
    if left:
        rows.append(("other weights", "", "", *(f"{n:,}" if n else "" for n in counts(left))))
    total = ("Total", "", "", *(f"{n:,}" for n in counts(set(sizes))))
    header, *body, footer = _aligned([_COLUMNS, *rows, total])
    rule = "-" * len(header)
    return [type(policy).__name__, header, rule, *body, rule, footer]


def one_line(policy: Policy) -> str:
    """Such as `image: ConvNet, direction: one-hot -> MLP(64, 64) -> Categorical`."""
    trunk, layers, _ = policy.traits().network
    if trunk is None:
        inner = "; ".join(map(one_line, policy.sub_policies))
        return f"{type(policy).__name__}({inner})" if inner else type(policy).__name__
    observed, acted = (policy.caller.spaces[name].paths for name in ("observation", "action"))
    inputs = {observed[index]: each.steps[-1] for index, each in trunk.encoder.readings().items()}
    heads = {acted[index]: type(head).__name__ for index, (head, *_) in layers.items()}
    for path, parents in policy.parent_paths.items():
        heads[path] += " given " + " and ".join(map(path_name, parents))
    return " -> ".join([_listed(inputs), _layer_name(trunk.torso), _listed(heads)])


def _parts(policy: Policy) -> Iterator[_Part]:
    """From the observation to the action. Leaves that an inner policy shares are listed there."""
    inner, network = policy.sub_policies, policy.traits().network
    if not any(each.observation_spec == policy.observation_spec for each in inner):
        yield from _observations(policy, network)
    if (trunk := network.trunk) is not None:
        shapes = trunk.embedding_shapes.items()
        shape = ", ".join(f"{key}: {each}" if key else str(each) for key, each in shapes)
        yield _Part("torso", shape, _layer_name(trunk.torso), [trunk.torso])
    for layer in compat.held_layers(policy):
        name = next((key for key, value in vars(policy).items() if value is layer), None)
        if layer in inner:
            yield _Part((name or "policy").strip("_"), what=type(layer).__name__)
            yield from (part._replace(name=_INDENT + part.name) for part in _parts(layer))
        elif trunk is None:
            yield _Part((name or "layer").strip("_"), "", _layer_name(layer), [layer])
    if not any(each.action_spec == policy.action_spec for each in inner):
        yield from _actions(policy, network)


def _observations(policy: Policy, network: Network) -> Iterator[_Part]:
    layout = policy.caller.spaces["observation"]
    readings = {} if network.trunk is None else network.trunk.encoder.readings()
    roles = {
        **dict.fromkeys(policy.mask_paths, "mask"),
        **dict.fromkeys(policy.bounds_paths, "bounds"),
    }
    for index, (path, spec) in enumerate(zip(layout.paths, layout.specs, strict=True)):
        steps, layers = readings.get(index, ((), ()))
        words = [*([roles[path]] if path in roles else []), *steps]
        what = ", ".join(words) or ("unused" if network.is_complete else "")
        yield _Part(layout.names[index], _shape(spec), what, layers)


def _actions(policy: Policy, network: Network) -> Iterator[_Part]:
    layout, parents = policy.caller.spaces["action"], policy.parent_paths
    limits = {"masked": policy.mask_paths.values(), "bounded": policy.bounds_paths.values()}
    for index, (path, spec) in enumerate(zip(layout.paths, layout.specs, strict=True)):
        layers = network.heads.get(index, ())
        words = [type(head).__name__ for head in layers[:1]]
        if path in parents:
            words.append("given " + " and ".join(map(path_name, parents[path])))
        words += [word for word, limited in limits.items() if path in limited]
        yield _Part(layout.names[index], _shape(spec), ", ".join(words), layers)


def _state(policy: Policy) -> list[_Part]:
    layout = policy.caller.spaces["state"]
    return [
        _Part(name, _shape(spec)) for name, spec in zip(layout.names, layout.specs, strict=True)
    ]


def _shape(spec: Spec) -> str:
    """With the number of choices of a discrete leaf, whose shape says little."""
    if spec.kind != "discrete" or not spec.size:
        return str(spec.shape)
    most = int(spec.high.max()) - int(spec.low.min()) + 1
    return f"{spec.shape} of {most:,}" if spec.shape else f"1 of {most:,}"


def _layer_name(layer: keras.Layer) -> str:
    name = type(layer).__name__
    if type(layer) is MLP:
        return f"{name}({', '.join(str(each.units) for each in layer.layers)})"
    if isinstance(layer, Recurrent):
        chain = [each for each in (layer.before, *layer.cells, layer.after) if each is not None]
        return " -> ".join(map(_layer_name, chain))
    if name.endswith("Cell") and hasattr(layer, "units"):
        return f"{name.removesuffix('Cell')}({layer.units})"
    return name


def _listed(kinds: dict[Path, str]) -> str:
    """Each leaf with its kind, or the commonest kinds with their counts."""
    named = ", ".join(
        f"{path_name(path)}: {kind}" if path else kind for path, kind in kinds.items()
    )
    if len(kinds) <= _MOST_NAMED and len(named) <= _MOST_CHARACTERS:
        return named or "nothing"
    common = collections.Counter(kinds.values()).most_common(_MOST_NAMED)
    others = len(kinds) - sum(count for _, count in common)
    words = [f"{count} x {kind}" for kind, count in common]
    return ", ".join([*words, f"{others} more"] if others else words)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>", widths)
        ).rstrip()
        for row in rows
    ]
