"""Says why a learner and its parts cannot work together.

The checks on layers come at a learner's first step, and not when it is made, so that a stored run
goes on.
"""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies._core import examples, training
from tfpolicies._core.layout import Layout
from tfpolicies._core.legality import masks
from tfpolicies._core.module_weights import ModuleWeight
from tfpolicies._system import compat
from tfpolicies.distributions import WithLatent
from tfpolicies.learners.collector import Collector
from tfpolicies.networks import Recurrent
from tfpolicies.policies.policy import Policy
from tfpolicies.replay.pool import ReplayPool
from tfpolicies.specs import Nest
from tfpolicies.values import StateValue

_CELL_OPTIONS = ("dropout", "recurrent_dropout", "activity_regularizer")
_OR_FREEZE = "or set its trainable=False to keep it as it is."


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
    example = policy.traits().example if kl_cost else None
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
        policy.traits().require_density()
    except ValueError as error:
        raise ValueError(f"SAC cannot train this policy: {error}") from None
    for leaf in policy.traits().example.leaves():
        exact = leaf.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        if leaf.spec.is_continuous and leaf.spec.size and not exact:
            raise ValueError(
                f"SAC differentiates through samples, which is biased for a {leaf.name}; "
                "use a squashed head, or PPO."
            )


def _remembers_draws(policy: Policy) -> bool:
    """Whether what a step draws changes the next one's distribution, as a held latent does."""
    rows = policy.traits().example_rows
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


def require_applied(*parts: keras.Layer) -> None:
    """Refuses what no learner applies: training mode in a cell, and Keras 2's penalties."""
    for model in parts:
        _require_plain_cells(model)
        _require_no_keras_2_penalties(model)


def require_one_mode(model: Policy | StateValue, learner: str) -> None:
    """Refuses layers that act otherwise in training mode, which likelihood ratios rule out.

    Args:
        model: The policy, or a critic that shares layers with it.
        learner: The learner's name.
    """
    layout, bounded = Layout(model.observation_spec, "observation"), model.caller.bounded
    observation = examples.with_valid_bounds(layout, examples.example(layout, [2]), bounded)

    def run() -> Nest:
        if isinstance(model, StateValue):
            return model(observation)
        return model.distribution(observation).draw(None)[:2]

    with training.training_pass():
        usual = tree.flatten(run())
    with training.dry_run(model) as changed:
        differs = not all(map(np.array_equal, tree.flatten(run()), usual))
    changing = set(map(id, changed))
    leaves = [each for each in compat.all_layers(model) if not compat.held_layers(each)]
    causes = [each for each in leaves if changing & set(map(id, each.variables))]
    kinds = sorted({type(each).__name__ for each in causes if each.trainable})
    if kinds or ((differs or changed) and not causes):
        raise ValueError(
            f"{learner} cannot run the {'critic' if isinstance(model, StateValue) else 'policy'}'s "
            f"{' and '.join(kinds) or 'layers'} in training mode, since its ratios need the very "
            f"function that acted. Use LayerNormalization, remove the layer, {_OR_FREEZE}"
        )


def require_no_constraints(policy: Policy, learner: str) -> None:
    """For a learner that has no optimizer to apply them."""
    if constrained := [each for each in policy.trainable_variables if each.constraint is not None]:
        raise ValueError(
            f"{learner} cannot apply the constraint on {constrained[0].path}: it would undo the "
            "trust region's step. PPO and SAC apply constraints."
        )


def _require_plain_cells(model: keras.Layer) -> None:
    recurrent = [each for each in compat.all_layers(model) if isinstance(each, Recurrent)]
    layers = [x for each in recurrent for cell in each.cells for x in compat.all_layers(cell)]
    for layer in (each for each in layers if each.trainable):
        found = [name for name in _CELL_OPTIONS if getattr(layer, name, None)]
        if found or isinstance(layer, (keras.layers.BatchNormalization, keras.layers.Dropout)):
            raise ValueError(
                f"Recurrent cells always run in inference mode, so {layer.name}'s "
                f"{' and '.join(found) or 'training mode'} would have no effect. Put such a layer "
                f"in Recurrent's `before` or `after`, {_OR_FREEZE}"
            )


def _require_no_keras_2_penalties(model: keras.Layer) -> None:
    for weight in (each for each in model.trainable_variables if isinstance(each, ModuleWeight)):
        modules = weight.holders[1:]
        # `Transformed` applies such a network's masks, which are constraints, as it reads them.
        is_mask = any(isinstance(each, tfp.bijectors.AutoregressiveNetwork) for each in modules)
        is_constrained = weight.value.constraint and not is_mask
        if is_constrained or any(getattr(each, "losses", ()) for each in modules):
            raise ValueError(
                f"The regularisers and constraints inside {weight.holders[0].name} belong to "
                "Keras 2 or TensorFlow, and cannot be applied. Use Keras 3 layers for them."
            )


def _shapes(nest: Nest) -> Nest:
    return Layout(nest, "field").map(lambda spec: spec.shape)
