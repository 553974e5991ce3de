"""What a policy returns, and what can act, in every runtime."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, runtime_checkable

from tfpolicies.specs import BatchSize, Nest, Seed


class Step(NamedTuple):
    """One step of a policy for a batch of observations.

    Attributes:
        action: The action, in the action space's structure and dtype.
        log_prob: Its log-probability, with exactly the batch shape.
        state: What the next call takes as `state`; `()` without memory.
        info: What `log_probs` needs to score this step again exactly.
    """

    action: Nest
    log_prob: Any  # A tensor from a live policy, and a NumPy array from the other runtimes.
    state: Nest
    info: dict[str, Nest]


@runtime_checkable
class Actor(Protocol):
    """Anything that acts: a `Policy`, `CompiledPolicy`, `RemotePolicy` or loaded export.

    For the same observations, state and seed, all of them give the same step. Code that is
    written against this protocol, such as `learners.evaluate`, runs on any of them.
    """

    @property
    def observation_spec(self) -> Nest:
        """The observation's nest of `specs.Spec`."""

    @property
    def action_spec(self) -> Nest:
        """The action's nest of specs."""

    @property
    def state_spec(self) -> Nest:
        """The state's nest of specs; `()` without memory."""

    def initial_state(self, batch_size: BatchSize = None) -> Nest:
        """The state before the first step."""

    def act(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: Nest = None,
        seed: Seed = None,
        deterministic: bool = False,
    ) -> Step:
        """One step; see `Policy.act`."""

    def actions(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: Nest = None,
        seed: Seed = None,
        deterministic: bool = False,
    ) -> Nest:
        """The action of `act`, which may be cheaper than the whole step."""
