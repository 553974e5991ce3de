"""What a critic observes, and how a default one reads that: as its policy does."""

from __future__ import annotations

from typing import Any

from tfpolicies._core.layout import Layout
from tfpolicies._core.legality import masks
from tfpolicies._system import compat
from tfpolicies.networks.encoder import Encoder
from tfpolicies.networks.inputs import padded_sets
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest, Path
from tfpolicies.values.critics import Critic


def require_critic(critic: Critic, kind: type[Critic], *observed: Nest) -> None:
    """The critic must be of this kind, and observe one of these nests of specs."""
    if not isinstance(critic, kind):
        raise TypeError(f"critic: expected a values.{kind.__name__}, got {type(critic).__name__}.")
    if masks.two_valued(critic.observation_spec) not in map(masks.two_valued, observed):
        raise ValueError(
            f"critic: expected it to observe {observed[0]}, got {critic.observation_spec}."
        )


def critic_options(policy: Policy, observed: Nest = None) -> dict[str, Any]:
    """The options with which a critic reads observations as the policy does, and scales them.

    `observed` has the critic's specs, if it sees more than the policy.
    """
    encoders = [part for part in compat.all_layers(policy) if isinstance(part, Encoder)]
    given = {
        (_within_observation(path), spec): encoding
        for encoder in encoders
        for path, spec, encoding in encoder.given_encodings()
    }
    layout, named = Layout(observed or policy.observation_spec, "observation"), {}
    for path, spec in zip(layout.paths, layout.specs, strict=True):
        if encoding := given.get((_within_observation(path), spec)):
            named[path] = encoding
    readers = {
        _within_observation(path): layer
        for encoder in encoders
        for path, layer in encoder.new_set_encoders().items()
    }
    preprocessors = {
        each.path: readers.pop(_within_observation(each.path))
        for each in padded_sets(layout, range(len(layout.specs)))
        if _within_observation(each.path) in readers
    }
    normalizers = [part for part in compat.all_layers(policy) if isinstance(part, Normalizer)]
    return {
        "normalize": True if any(not each.is_automatic for each in normalizers) else "auto",
        "magnify_sparse": all(each.magnify_sparse for each in normalizers),
        "encodings": named or None,
        "preprocessors": preprocessors or None,
        "observation_keys": _without_unread_tables(policy, layout, encoders),
    }


def _without_unread_tables(
    policy: Policy, layout: Layout, encoders: list[Encoder]
) -> list[Path] | None:
    """A critic's keys, less the tables of bounds that the policy's torso skips; `None` if none.

    Such a table has an entry for each slot of a set, so it holds their order and their padding.
    """
    bounded = policy.caller.bounded
    read = {_within_observation(path) for encoder in encoders for path in encoder.part_paths()}
    unread = [
        path
        for path, spec in zip(layout.paths, layout.specs, strict=True)
        if path in bounded
        and spec.size > 2 * bounded[path].size
        and _within_observation(path) not in read
    ]
    hidden = {*unread, *masks.Masks(layout, None, masks.DEFAULT_KEY).paths}
    return [path for path in layout.paths if path not in hidden] if unread else None


def _within_observation(path: Path) -> Path:
    """A latent policy's decoder sees the same leaves under the key "observation"."""
    return _within_observation(path[1:]) if path[:1] == ("observation",) else path
