"""Says why a learner and its parts cannot work together, before any training."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies._core import masks, models
from tfpolicies._core.layout import Layout
from tfpolicies._system import compat
from tfpolicies.distributions import WithLatent
from tfpolicies.environments import statistics
from tfpolicies.learners.collector import Collector
from tfpolicies.networks import encodings
from tfpolicies.networks.branches import padded_sets
from tfpolicies.networks.encoder import Encoder
from tfpolicies.networks.normalizer import Normalizer
from tfpolicies.policies.policy import Policy
from tfpolicies.policies.probing import example_distribution, example_row, require_density
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Nest, Path, Spec
from tfpolicies.values.critics import Critic


def require_parts(policy: Policy, env: object, collector: object, pool: object) -> None:
    """Checks what a learner was given in place of its own collector and pool."""
    if not (pool is None or isinstance(pool, ReplayPool)):
        raise TypeError(f"pool: expected a tfpolicies.ReplayPool, got {type(pool).__name__}.")
    if collector is None:
        return
    if not isinstance(collector, Collector):
        raise TypeError(f"collector: expected a Collector, got {type(collector).__name__}.")
    if env is not None:
        raise ValueError("Expected either env or collector, which has its own environments.")
    require_same_specs(collector, policy, "observation_spec", "action_spec")


def require_same_specs(collector: Collector, policy: Policy, *names: str) -> None:
    """The collector's policy must have these specs of the one that is trained."""
    for name in names:
        wanted, found = getattr(policy, name), getattr(collector.policy, name)
        if masks.two_valued(wanted) != masks.two_valued(found):
            raise ValueError(f"collector: expected a policy with the {name} {wanted}, got {found}.")


def require_fields(pool: ReplayPool, wanted: dict[str, Nest]) -> None:
    """The pool must have these fields, in these shapes. It may have more."""
    for name, nest in wanted.items():
        found = pool.fields.get(name) if isinstance(pool.fields, dict) else None
        if found is None or _shapes(found) != _shapes(nest):
            raise ValueError(
                f"pool: expected a field {name!r} shaped like {nest}, got {found}. "
                "ReplayPool.for_transitions makes a pool that fits."
            )


def require_likelihood_ratios(policy: Policy, learner: str, kl_cost: float) -> None:
    """Every part that trains must have a density, and must be what drew its values."""
    if kl_cost and "kl" not in policy.info_spec:
        raise ValueError("kl_cost: only a LatentPolicy has a KL to a prior.")
    example = example_distribution(policy) if kl_cost else None
    if isinstance(example, WithLatent) and example.prior is None and example.posterior.noise_size:
        raise ValueError(f"kl_cost: the encoder's {example.posterior.name} has no prior.")
    try:
        policy.check_likelihood_ratios()
    except ValueError as error:
        raise ValueError(f"{learner} cannot train this policy: {error}") from None


def require_soft_actor(policy: Policy) -> None:
    """SAC draws anew for replayed observations, and differentiates through continuous samples."""
    if policy.has_memory and _remembers_draws(policy):
        raise ValueError(
            "SAC replays only observations into a policy's memory, and this one also holds what "
            "the policy drew, such as a latent; use PPO."
        )
    if policy.bounds_paths:
        raise ValueError(
            "SAC aims for one entropy in every state, which bounds from the observation may rule "
            "out; use PPO."
        )
    try:
        require_density(policy)
    except ValueError as error:
        raise ValueError(f"SAC cannot train this policy: {error}") from None
    for leaf in example_distribution(policy).leaves():
        exact = leaf.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        if leaf.spec.is_continuous and leaf.spec.size and not exact:
            raise ValueError(
                f"SAC differentiates through samples, which is biased for a {leaf.name}; "
                "use a squashed head, or PPO."
            )


def _remembers_draws(policy: Policy) -> bool:
    """Whether what a step draws changes the next one's distribution, as a held latent does."""
    rows = example_row(policy)
    first, state = policy.pure_distribution(rows)
    if isinstance(first, WithLatent):
        return True
    replayed, _ = policy.pure_distribution(rows._replace(state=state))
    for noise in np.random.default_rng(0).normal(size=(4, 1, policy.noise_size)):
        step = policy.pure_step(rows, tf.constant(noise, tf.float32) if noise.size else None)
        taken, _ = policy.pure_distribution(rows._replace(state=step.state))
        if not np.allclose(taken.score(step.action), replayed.score(step.action), 1e-6, 1e-6):
            return True
    return False


def require_critic(critic: Critic, kind: type[Critic], policy: Policy) -> None:
    """The critic must be of this kind, and observe what the policy does."""
    if not isinstance(critic, kind):
        raise TypeError(f"critic: expected a values.{kind.__name__}, got {type(critic).__name__}.")
    observed = critic.observation_spec
    if masks.two_valued(observed) != masks.two_valued(policy.observation_spec):
        raise ValueError(
            f"critic: expected it to observe {policy.observation_spec}, got {observed}."
        )


def normalizes(model: keras.Layer) -> bool:
    """Whether any part of a policy or critic keeps running statistics."""
    return any(isinstance(part, Normalizer) for part in compat.all_layers(model))


def critic_options(policy: Policy) -> dict[str, Any]:
    """The options with which a critic reads observations as the policy does, and scales them."""
    encoders = [part for part in compat.all_layers(policy) if isinstance(part, Encoder)]
    given = {
        (_within_observation(path), spec): encoding
        for encoder in encoders
        for path, spec, encoding in encoder.given_encodings()
    }
    layout, named = Layout(policy.observation_spec, "observation"), {}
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
        "observation_keys": _without_unread_tables(policy, encoders),
    }


def _without_unread_tables(policy: Policy, encoders: list[Encoder]) -> list[Path] | None:
    """A critic's keys, less the tables of bounds that the policy's torso skips; `None` if none.

    Such a table has an entry for each slot of a set, so it holds their order and their padding.
    """
    layout, bounded = (
        Layout(policy.observation_spec, "observation"),
        models.arguments(policy).bounded,
    )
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


def env_id(env: object) -> str | None:
    """The id under which the environment, or the first of several, was made."""
    specs = (getattr(getattr(x, "unwrapped", x), "spec", None) for x in statistics.layers(env))
    return next(filter(None, (getattr(spec, "id", None) for spec in specs)), None)


def has_pictures(observation_spec: Nest) -> bool:
    """Whether a policy would, by default, put any of the observation through a `ConvNet`."""
    specs = Layout(observation_spec, "observation").specs
    return any(encodings.choose(spec, "auto", normalize=True) == "image" for spec in specs)


def has_images(policy: Policy) -> bool:
    """Whether it observes large grids, whose convolutions XLA runs slowly on a CPU."""
    return any(map(is_large_grid, Layout(policy.observation_spec, "observation").specs))


def is_large_grid(spec: Spec) -> bool:
    """Whether the leaf is a picture, or as large as a small one."""
    return spec.kind == "box" and len(spec.shape) > 1 and spec.size > 256


def _within_observation(path: Path) -> Path:
    """A latent policy's decoder sees the same leaves under the key "observation"."""
    return _within_observation(path[1:]) if path[:1] == ("observation",) else path


def _shapes(nest: Nest) -> Nest:
    return Layout(nest, "field").map(lambda spec: spec.shape)
