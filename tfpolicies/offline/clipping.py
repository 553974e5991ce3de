"""Finds the logged actions that were clipped to a bound, on which a squashed policy has no mass.

Their log-prob is a mass, so its ratio to a density would mean nothing.
"""

from __future__ import annotations

import functools
import operator

import numpy as np

from tfpolicies._core.layout import Layout
from tfpolicies.distributions import ClippedNormal
from tfpolicies.distributions.bounded import Bounded
from tfpolicies.distributions.distribution import tolerance
from tfpolicies.distributions.explored import Explored
from tfpolicies.policies.policy import Policy
from tfpolicies.replay.logs import Logs
from tfpolicies.specs import Array


def clipped_rows(policy: Policy, logs: Logs) -> Array:
    """A flag for each row. A squashed action that rounded to a bound has a record of that."""
    found, example = np.zeros(len(logs.places), bool), policy.traits().example
    # A policy that needs more of `info`, such as a latent, can score only the logs of its own kind.
    if policy.info_spec.keys() != {"unsquashed"}:
        return found
    layout = Layout(policy.action_spec, "action")
    leaves = (example.base if isinstance(example, Explored) else example).leaves()
    for leaf, path, action in zip(leaves, layout.paths, layout.flatten(logs.rows["action"])):
        if (
            not isinstance(leaf, Bounded)
            or isinstance(leaf, ClippedNormal)
            or leaf.support != leaf.spec
        ):
            continue
        action, bounds = action.reshape(len(found), -1).astype(np.float32), leaf.bounds
        is_clipped = ((action <= bounds.low) | (action >= bounds.high)) & bounds.free
        if "info" in logs.rows:
            record = functools.reduce(operator.getitem, path, logs.rows["info"]["unsquashed"])
            # With a flow, the record has the point itself before its anchor and offset.
            point = record.sum(axis=1) if leaf.flow is None else record[:, 0]
            slack = tolerance(leaf.spec, action).numpy()
            was_squashed = np.abs(bounds.forward(point).numpy() - action) <= slack
            # A point far beyond a bound fits both kinds of head, so all the others decide.
            if was_squashed.sum() > (np.abs(point - action) <= slack).sum():
                is_clipped &= ~was_squashed
        found |= is_clipped.any(axis=1)
    return found
