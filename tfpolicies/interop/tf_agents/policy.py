"""A policy as a `TFPolicy`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tree
from tf_agents.policies import TFPolicy
from tf_agents.trajectories import PolicyStep, TimeStep, policy_step, time_step

from tfpolicies._core import rows
from tfpolicies._core.calls import no_autograph
from tfpolicies._core.layers import tf_variables
from tfpolicies._math import seeds
from tfpolicies._system.compat import StrictRestore
from tfpolicies.distributions.explored import Explored
from tfpolicies.interop.tf_agents.bridge import Bridge, Inputs
from tfpolicies.interop.tf_agents.distribution import LeafDistribution, as_seed
from tfpolicies.interop.tf_agents.tensor_specs import as_tensor_spec, checked_spec, conform
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest, Seed
from tfpolicies.step import Step


def as_tf_policy(
    policy: Policy,
    *,
    emit_log_probability: bool = False,
    emit_info: bool = True,
    time_step_spec: TimeStep | None = None,
    action_spec: Nest = None,
    name: str | None = None,
) -> TFPolicy:
    """Any policy as a `TFPolicy` that shares its weights. A FIRST step resets the state.

    Its `distribution()` has one for each leaf, with the state and the info of the greedy step.
    `PolicySaver` saves only its `action`. One seed always gives the same noise, so
    `PolicySaver(seed=...)` repeats it at every step; calls without follow `tf.random.set_seed`.

    Args:
        policy: The policy.
        emit_log_probability: Whether the policy info has `log_probability`: as in
            TF-Agents, a nest like the action. Its leaves add up to `Step.log_prob`.
        emit_info: Whether the policy info has the entries of `Step.info`. Turn it off to
            fill a buffer made from an agent's `collect_data_spec`.
        time_step_spec: The environment's, if its containers or dtypes are not those of
            `as_tensor_spec(policy.observation_spec)`, or its reward is not one float.
        action_spec: Likewise.
        name: The module's name.
    """
    bridge = Bridge(policy, action_spec)
    if time_step_spec is None:
        time_step_spec = time_step.time_step_spec(checked_spec(None, bridge.observation))
    if not isinstance(time_step_spec, TimeStep):
        raise TypeError(f"time_step_spec: expected a TimeStep of specs, got {time_step_spec}.")
    checked_spec(time_step_spec.observation, bridge.observation)
    return _Policy(bridge, time_step_spec, emit_log_probability, emit_info, name)


class _Info(dict[str, Any]):
    """`tf.Module` would wrap a plain dict, which hides it from `get_log_probability`."""


class _Policy(StrictRestore, TFPolicy):
    def __init__(
        self,
        bridge: Bridge,
        time_step_spec: TimeStep,
        emit_log_probability: bool,
        emit_info: bool,
        name: str | None,
    ) -> None:
        info_spec = as_tensor_spec(bridge.policy.info_spec, "info") if emit_info else {}
        masked = any(action is not None for action in bridge.policy.mask_paths.values())
        restricted = masked or bridge.policy.bounds_paths
        super().__init__(
            time_step_spec,
            bridge.action_spec,
            bridge.state_spec,
            _Info(info_spec) or (),
            clip=False,  # Actions are in bounds already.
            emit_log_probability=emit_log_probability,
            automatic_state_reset=False,  # `first` does it, for any batch shape.
            # For the wrappers that draw actions of their own, such as EpsilonGreedyPolicy.
            observation_and_action_constraint_splitter=bridge.split_mask if restricted else None,
            name=name or "tfpolicies",
        )
        self._bridge, self._emit_info = bridge, emit_info
        self._weights = tf_variables(bridge.policy.variables)

    @no_autograph
    def _action(self, time_step: TimeStep, policy_state: Nest, seed: Any = None) -> PolicyStep:
        inputs = self._read(time_step, policy_state)
        step = self._step(inputs, as_seed(seed))
        info = self._info(step)
        if self.emit_log_probability:
            info = policy_step.set_log_probability(info, self._log_probability(inputs, step))
        state = conform(self._bridge.state_spec, step.state)
        return PolicyStep(conform(self._bridge.action_spec, step.action), state, info)

    @no_autograph
    def _distribution(self, time_step: TimeStep, policy_state: Nest) -> PolicyStep:
        """The state and the info are the greedy step's, as `GreedyPolicy` passes them on."""
        inputs, spec = self._read(time_step, policy_state), self._bridge.action_spec
        distribution, state = self._bridge.distribution(inputs)
        shares_a_toss = isinstance(distribution, Explored) and not distribution.is_its_leaf
        if self._bridge.policy.parent_paths or shares_a_toss:
            raise NotImplementedError(  # The error by which a TFPolicy says that it has none.
                "TF-Agents takes a nest of independent distributions, and this policy's leaves "
                "depend on each other. Use action(), or the policy's own distribution()."
            )
        dtypes = [leaf.dtype for leaf in tree.flatten(spec)]
        leaves = list(map(LeafDistribution, distribution.leaves(), dtypes))
        return PolicyStep(
            tree.unflatten_as(spec, leaves),
            conform(self._bridge.state_spec, state),
            self._info(self._step(inputs, None)),
        )

    def _read(self, time_step: TimeStep, state: Nest) -> Inputs:
        # SavedModelPyTFEagerPolicy warms up on a time step of zeros, which no reset gives.
        warm_up = tf.equal(time_step.step_type, 0) & tf.equal(time_step.discount, 0)
        return self._bridge.read(time_step.observation, time_step.step_type, state, warm_up)

    def _step(self, inputs: Inputs, seed: Seed) -> Step:
        """One step or a sequence of them; greedy if there is no seed."""
        policy, greedy = self._bridge.policy, seed is None
        observation, state, first, sequence = inputs
        if first is None or not sequence:
            return policy.act(observation, state, first=first, seed=seed, deterministic=greedy)

        def advance(now: Nest, before: Nest) -> tuple[Nest, Nest]:
            step = policy.act(now[0], before, seed=now[1], deterministic=greedy)
            return step._replace(state=()), step.state

        shape = rows.shape_of(first)
        row_seeds = seeds.row_seed_tensor(0 if greedy else seed, tf.shape(first), first.shape)
        start = policy.initial_state(shape[0])
        steps, state = rows.scan_sequences(
            advance,
            rows.rebatch((observation, row_seeds), 2, [-1]),
            start if state is None else conform(start, state),
            rows.Timeline(first, None),
        )
        return rows.rebatch(steps, 1, shape)._replace(state=state)

    def _info(self, step: Step) -> Nest:
        if not (self._emit_info and step.info):
            return ()
        return conform(_Info({key: self.info_spec[key] for key in step.info}), step.info)

    def _log_probability(self, inputs: Inputs, step: Step) -> Nest:
        actions, parts = self._bridge.action.flatten(step.action), [step.log_prob]
        if len(actions) > 1:
            joint, _ = self._bridge.distribution(inputs, step.info)
            leaves = joint.given(step.action).leaves()
            parts = [leaf.log_prob(action) for leaf, action in zip(leaves, actions, strict=True)]
            parts[0] = step.log_prob - tf.add_n(parts[1:])  # So it holds any latent's term too.
        return tree.unflatten_as(self._bridge.action_spec, parts)
