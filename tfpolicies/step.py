"""What a policy returns, in every runtime."""

from typing import Any, NamedTuple

from tfpolicies.specs import Nest


class Step(NamedTuple):
    """One step of a policy for a batch of observations.

    Attributes:
        action: The action, in the action space's structure and dtype.
        log_prob: Its log-probability, with exactly the batch shape.
        state: What the next call takes as `state`; `()` without memory.
        info: What `log_probs` needs to score this step again exactly.
    """

    action: Nest
    log_prob: Any
    state: Nest
    info: dict[str, Nest]
