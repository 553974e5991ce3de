"""Runs the new policy, and any critic, over the logged episodes."""

from __future__ import annotations

import numpy as np
import tree

from tfpolicies._core import choices
from tfpolicies.distributions import Distribution, WithLatent
from tfpolicies.policies.policy import Policy
from tfpolicies.replay.logs import Logs
from tfpolicies.specs import Array, Nest
from tfpolicies.values import ActionValue, DiscreteActionValues
from tfpolicies.values.judging import Critic

_ACTION_SAMPLES = 16


def score(
    policy: Policy, critic: Critic | None, logs: Logs, random: np.random.Generator
) -> tuple[Array, Array, Array]:
    """For each row: the action's log-prob and its Q, and the policy's V. Zeros without a critic."""
    remembers = any(each is not None and each.state_spec != () for each in (policy, critic))
    found = np.zeros((3, len(logs.places)))
    for indices, valid in (logs if remembers else logs.cut(1)).batches():
        rows = logs.take(indices)
        distribution, _ = policy.unroll(rows["observation"], info=rows.get("info"))
        if isinstance(distribution, WithLatent):
            own = policy.unroll(rows["observation"])[0].drawn
            if not np.array_equal(np.array(own)[valid], np.array(distribution.drawn)[valid]):
                raise ValueError("policy: it holds its latent for other steps than the logs did.")
        columns = [distribution.log_prob(rows["action"])]
        if isinstance(critic, DiscreteActionValues):
            columns += _exact_values(critic, distribution, rows)
        elif critic is not None:
            columns += _sampled_values(critic, distribution, rows, random)
        found[: len(columns), indices[valid]] = np.array(columns)[:, valid]
    return found[0], found[1], found[2]


def _exact_values(
    critic: DiscreteActionValues, distribution: Distribution, rows: dict[str, Nest]
) -> list[Array]:
    values, spec = np.asarray(critic.unroll(rows["observation"])[0], float), critic.action_spec
    taken = np.asarray(choices.indices(rows["action"], spec))[..., None]
    chances = [distribution.prob(spec.low + index) for index in range(values.shape[-1])]
    expected = np.sum(np.stack(chances, axis=-1) * values, axis=-1)
    return [np.take_along_axis(values, taken, axis=-1)[..., 0], expected]


def _sampled_values(
    critic: ActionValue,
    distribution: Distribution,
    rows: dict[str, Nest],
    random: np.random.Generator,
) -> list[Array]:
    """Sampling adds variance to V, and no bias."""
    samples = distribution.sample(_ACTION_SAMPLES, seed=random)
    values = [
        critic(rows["observation"], tree.map_structure(lambda leaf, i=index: leaf[i], samples))
        for index in range(_ACTION_SAMPLES)
    ]
    return [critic(rows["observation"], rows["action"]), np.mean(values, axis=0)]
