"""What every policy promises, as checks that run on any policy or head."""

from __future__ import annotations

import contextlib
import pathlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfpolicies import heads, networks, specs
from tfpolicies._core import choices
from tfpolicies._core.layers import clone
from tfpolicies._core.layout import MASK_KEY
from tfpolicies._system import compat
from tfpolicies._system.extras import ExtraMissing
from tfpolicies.policies.actor import ActorPolicy
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.specs import Nest, Space, Spec
from tfpolicies.testing.contract import density, live, runtimes, sharing
from tfpolicies.testing.contract.episode import ContractError, Episode

__all__ = ["ContractError", "check_head", "check_policy"]

_CHECKS: dict[str, Callable[[Episode], None]] = {
    "shapes": live.check_shapes,
    "space": live.check_space,
    "seeds": live.check_seeds,
    "rescoring": live.check_rescoring,
    "state": live.check_state,
    "saturation": live.check_saturation,
    "density": density.check_density,
    "saving": runtimes.check_saving,
    "eager": runtimes.check_eager,
    "traced": runtimes.check_traced,
    "xla": runtimes.check_xla,
    "compiled": runtimes.check_compiled,
    "threads": sharing.check_threads,
    "training": sharing.check_training,
    "bad_rows": sharing.check_bad_rows,
    "forks": sharing.check_forks,
    "litert": runtimes.check_litert,
    "onnx": runtimes.check_onnx,
    "export": runtimes.write_export,
}
_NEED_COMPILED = ("threads", "training", "bad_rows", "forks")
# How a policy that breaks a promise fails. Anything else is a bug, and keeps its traceback.
_FAILURES = (
    ContractError,
    NotImplementedError,
    compat.LiteRtMissing,
    ExtraMissing,
    TypeError,
    ValueError,
    tf.errors.OpError,
)


def check_policy(
    policy: Policy | Mapping[str, Policy],
    *,
    observations: Nest = None,
    custom_objects: Mapping[str, object] | None = None,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
) -> None:
    """Runs the contract, and leaves the policy's weights as they were.

    The checks are `shapes`, `space`, `seeds`, `rescoring`, `state`, `saturation`, `density`,
    `saving`, `eager`, `traced`, `xla`, `compiled`, `threads`, `training`, `bad_rows`, `forks`,
    `litert`, `onnx` and `export`.

    Args:
        policy: A policy, or several by name, which share one process for their exports.
        observations: A batch of real observations to draw from. Default: random ones.
        custom_objects: As for `tfpolicies.load`.
        only: The checks to run. Default: all but `onnx`, which needs that extra.
        skip: The checks to leave out. With `compiled` go the four after it, which need it.

    Raises:
        ContractError: Lists each check that failed, with its cause.
    """
    policies = policy if isinstance(policy, Mapping) else {type(policy).__name__: policy}
    if not policies:
        raise ValueError("policy: expected at least one, got an empty mapping.")
    for name, each in policies.items():
        require_policy(each, f"policy {name}")
    chosen = _choose(only, skip)
    failures: dict[str, Exception] = {}

    @contextlib.contextmanager
    def reporting(name: str, check: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            failures[f"{name} fails the {check!r} check"] = error

    with tempfile.TemporaryDirectory() as scratch:
        exported = {}
        for index, (name, each) in enumerate(policies.items()):
            directory = pathlib.Path(scratch, str(index))
            episode = Episode(each, observations, custom_objects, directory)
            for check in chosen:
                with reporting(name, check):
                    _CHECKS[check](episode)
                    if check == "export":
                        exported[name] = episode
        runtimes.run_exports(list(exported.values()))
        for name, episode in exported.items():
            with reporting(name, "export"):
                runtimes.check_export(episode)
    if failures:
        lines = [f"{subject}: {error}" for subject, error in failures.items()]
        raise ContractError("\n".join(lines)) from next(iter(failures.values()))


def check_head(
    head: heads.Head,
    action_space: Space,
    *,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
) -> None:
    """Runs `check_policy` on a small policy with a copy of `head` and disturbed weights.

    Args:
        head: The head.
        action_space: A space that it fits. A Discrete one gets a mask.
        only: As for `check_policy`.
        skip: As for `check_policy`.
    """
    if not isinstance(head, heads.Head):
        raise TypeError(f"head: expected a tfpolicies.heads.Head, got {type(head).__name__}.")
    policy = _policy_around(head, action_space)
    known = {keras.saving.get_registered_name(type(head)): type(head)}
    check_policy({type(head).__name__: policy}, custom_objects=known, only=only, skip=skip)


def _choose(only: Collection[str] | None, skip: Collection[str]) -> list[str]:
    only = [check for check in _CHECKS if check != "onnx"] if only is None else only
    for argument, names in (("only", only), ("skip", skip)):
        if isinstance(names, str) or not set(names) <= set(_CHECKS):
            raise ValueError(f"{argument}: expected a list of {list(_CHECKS)}, got {names!r}.")
    skip = [*skip, *_NEED_COMPILED] if "compiled" in skip else skip
    chosen = [check for check in _CHECKS if check in only and check not in skip]
    if not chosen:
        raise ValueError("only and skip leave no check to run.")
    return chosen


def _policy_around(head: heads.Head, action_space: Space) -> Policy:
    action = specs.from_space(action_space, "action")
    observation: Nest = {"features": Spec((3,), low=-1, high=1)}
    is_ranking = isinstance(head, heads.Ranking)
    if isinstance(action, Spec) and action.kind == "discrete":
        shape = choices.exists(action).shape
        observation[MASK_KEY] = Spec(shape[-1:] if is_ranking else shape, np.int8, kind="binary")
    copy, sets = clone(head, reinitialize=True), {}
    if isinstance(head, heads.Pointer) or (is_ranking and head.entities):
        key, slots = head.entities or "entities", choices.exists(action).shape[-1]
        valid = Spec((slots,), np.int8, kind="binary")
        observation[key] = {"features": Spec((slots, 2), low=-1, high=1), "valid": valid}
        sets[key] = networks.SetEncoder(8)
    policy = ActorPolicy(observation, action, networks.MLP((8,)), copy, preprocessors=sets)
    # Heads start near a constant function, which would hide most faults.
    random = np.random.default_rng(0)
    for weight in policy.trainable_weights:
        weight.assign_add(random.normal(0, 0.1, weight.shape))
    return policy
