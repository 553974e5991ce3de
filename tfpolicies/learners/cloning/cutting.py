"""Cuts episodes into the windows and the chunks that a wrapped policy observes and draws."""

from __future__ import annotations

import dataclasses

import numpy as np
import tree

from tfpolicies.policies.chunked import ChunkedPolicy
from tfpolicies.policies.history import HistoryPolicy
from tfpolicies.policies.policy import Policy
from tfpolicies.replay.logs import Logs
from tfpolicies.specs import Array

_CUT_FOR = (HistoryPolicy, ChunkedPolicy)  # A subclass may do more, which cutting would skip.


def innermost(policy: Policy) -> Policy:
    """The policy that the rows of `cut` are for: the one inside any windows and chunks."""
    if type(policy) in _CUT_FOR:
        return innermost(policy.policy)
    if _has_chunks(policy):
        raise ValueError(
            f"Cloning cannot cut chunks through a {type(policy).__name__}. Clone the ChunkedPolicy "
            "itself, and wrap it afterwards."
        )
    return policy


def cut(policy: Policy, logs: Logs) -> Logs:
    """The same rows, each with the window that ends at it and the chunk that begins at it.

    Beyond an episode, its first observation or its last action repeats. A row gets the weight 0
    if it needs steps that the logs lack, or if any action in its chunk has that weight.

    Args:
        policy: The policy, with its wrappers.
        logs: Episodes that are not yet cut into pieces, with a `weight`.
    """
    if type(policy) not in _CUT_FOR:
        return logs
    rows = dict(logs.rows)
    if isinstance(policy, HistoryPolicy):
        indices, is_known = _neighbours(logs, np.arange(1 - policy.steps, 1))
        rows["observation"] = policy.map_windows(lambda leaf, _: leaf[indices], rows["observation"])
    else:
        indices, is_known = _neighbours(logs, np.arange(policy.horizon))
        rows["action"] = tree.map_structure(lambda leaf: leaf[indices], rows["action"])
        is_known &= logs.rows["weight"][indices].all(axis=1)
    rows["weight"] = rows["weight"] * is_known
    if logs.rows["weight"].any() and not rows["weight"].any():
        raise ValueError(_why_none_counts(policy, logs))
    return cut(policy.policy, dataclasses.replace(logs, rows=rows))


def _why_none_counts(policy: HistoryPolicy | ChunkedPolicy, logs: Logs) -> str:
    longest = f"The longest episode has {logs.lengths.max()} steps"
    if isinstance(policy, HistoryPolicy):
        return (
            f"logs: no row has a whole window of {policy.steps} observations. {longest}, and only "
            "one whose start is marked can be padded. Log `first`, or use fewer steps."
        )
    return (
        f"logs: no row starts a whole chunk of {policy.horizon} actions that all have a weight. "
        f"{longest}, and only one whose end is marked can be padded. Mark the ends as "
        "`terminated` or `truncated`, or use shorter chunks."
    )


def _has_chunks(policy: Policy) -> bool:
    return isinstance(policy, ChunkedPolicy) or any(map(_has_chunks, policy.sub_policies))


def _neighbours(logs: Logs, offsets: Array) -> tuple[Array, Array]:
    """The rows `[N, len(offsets)]` within each row's episode, and whether none is missing."""
    if len(offsets) > 1 and logs.lengths.max() == 1 < len(logs.lengths):
        raise ValueError(
            "logs: each row is an episode, so there are no windows or chunks to cut. Log `first`, "
            "or `terminated` and `truncated`."
        )
    episodes, times = logs.episodes, logs.times[:, None] + offsets
    lasts = logs.lengths[episodes] - 1
    is_known = logs.has_start[episodes] | (times[:, 0] >= 0)
    is_known &= logs.has_end[episodes] | (times[:, -1] <= lasts)
    return logs.starts[episodes, None] + np.clip(times, 0, lasts[:, None]), is_known
