"""Runs a policy in environments and records what happens."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import tree

from tfpolicies._core.layout import MASK_KEY, Layout, path_name
from tfpolicies._core.legality import masks
from tfpolicies._core.partial import part_of
from tfpolicies._system import checks
from tfpolicies.environments import adapters, infos
from tfpolicies.environments.statistics import Statistics, layers, warn_lost
from tfpolicies.policies.policy import Policy
from tfpolicies.runs.loop import Diverged
from tfpolicies.runtimes.compiled import TrainingActor
from tfpolicies.specs import Nest, Spec
from tfpolicies.step import Actor, Step

GeneratorSeed: TypeAlias = "int | Sequence[int] | np.random.Generator | None"
_logger = logging.getLogger(__name__)


class Collector:
    """Acts through a `CompiledPolicy`; call `refresh` after the weights have changed.

    Args:
        policy: The policy. It may declare only some keys of the environment's observation.
        env: A Gymnasium or `gym` environment, a Gymnasium vector environment in any autoreset
            mode, or a list of either.
        seed: Seeds the environments and the policy's noise.

    Attributes:
        policy: The policy that acts.
        observation_spec: The specs of the recorded observations, which are whole.
        num_envs: The number of environments.
        episodes: The return and the length of each episode that ended; clear it at will.
        env: As given.
        actor: The compiled policy.
        statistics: Those of the environment's wrappers.
        is_collecting: True during a rollout, and still true after one that was cut short.
    """

    _state: Nest
    _running: np.ndarray

    def __init__(
        self, policy: Policy, env: adapters.Environments, seed: GeneratorSeed = None
    ) -> None:
        self.env, self._env = env, adapters.adapt(env)
        self.observation_spec = whole_observation(policy, self._env.observations.nest)
        self._is_partial = self.observation_spec is not policy.observation_spec
        require_same_spaces(policy.action_spec, self._env.actions)
        self.statistics = Statistics(env)
        self.num_envs = math.prod(self._env.batch_shape)
        self.episodes: list[tuple[float, int]] = []
        self._info_means = infos.Means()
        self.policy, self.is_collecting = policy, False
        self._random = np.random.default_rng(seed)
        self.actor = TrainingActor(policy, self.num_envs, random=self._random)
        flag = Spec((), bool)
        fields = {
            "observation": self.observation_spec,
            "state": policy.state_spec,
            "first": flag,
            "action": policy.action_spec,
            "log_prob": Spec(),
            "info": policy.info_spec,
            "next_observation": self.observation_spec,
            "reward": Spec(),
            **dict.fromkeys(("terminated", "truncated", "valid"), flag),
        }
        self._fields = [Layout(nest, name) for name, nest in fields.items()]
        self._states = self._fields[1]
        self.restart()

    def refresh(self) -> None:
        """Acts with the policy's current weights from now on."""
        self.actor.refresh()

    def collect(self, steps: int) -> dict[str, Nest]:
        """Takes `steps` steps in each environment.

        Returns:
            Arrays `[steps, num_envs, ...]`: the `observation`, and the `state` and `first` that the
            policy was given; its `action`, `log_prob` and `info`; and the `reward`,
            `terminated`, `truncated` and true `next_observation`. `valid` is false for the
            steps that a next-step autoreset spends on resetting.

        Raises:
            FloatingPointError: An observation, a reward or a log-prob is not finite.
            ValueError: A wrapper normalises the observations, with statistics that the policy
                would lack.
        """
        steps = checks.integer(steps, "steps")
        self.statistics.require_raw_observations()  # Only now, so that a stored run still opens.
        env, rows = self._env, []
        act = self._act_on_part if self._is_partial else self.actor.act
        stateful, batched = bool(self._states.specs), bool(env.batch_shape)
        if self.is_collecting:  # The rows of a rollout that was cut short are lost.
            self.restart()
        self.is_collecting = True
        env.take_endings()  # Those of a replay, or of a rollout that was cut short.
        for _ in range(steps):
            observation, state, first = env.observation, self._state, env.first
            if stateful:
                step = act(observation, state, first=first)
            else:
                step = act(observation)
            if not math.isfinite(step.log_prob.sum() if batched else step.log_prob):
                _explain_bad_step(self.policy, observation)
            self._state = step.state
            outcome = env.step(step.action)
            rows.append(
                (observation, state, first, step.action, step.log_prob, step.info, *outcome)
            )
        rollout = {}
        for layout, column in zip(self._fields, zip(*rows, strict=True), strict=True):
            stacked = adapters.stack(layout, column)
            rollout[layout.name] = stacked if batched else _with_env_axis(layout, stacked)
        for name in ("reward", "next_observation"):
            require_finite(rollout[name], name.removeprefix("next_"))
        self._count_episodes(rollout)
        self._info_means.add(env.take_endings())
        self.is_collecting = False
        return rollout

    def take_info(self) -> dict[str, float]:
        """The means of the numbers in the last `info` of each episode, since the last call."""
        return self._info_means.take()

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint holds. After a rollout that raised, it leads to new episodes."""
        return {
            "random": self._random.bit_generator.state,
            "history": None if self.is_collecting else self._env.history(),
            "state": self._states.flatten(self._state),
            "running": self._running,
            "statistics": self.statistics.read(),
            "info": self._info_means.read(),
        }

    def set_state(self, state: dict[str, Any]) -> bool:
        """Takes back what `get_state` gave. Returns whether the episodes go on."""
        self._random.bit_generator.state = state["random"]
        self.is_collecting, history = False, state["history"]
        self._info_means.write(state.get("info") or infos.Means().read())
        stored = [state["running"], *state["state"]]
        own = [self._running, *self._states.flatten(self._state)]
        fits = history and list(map(np.shape, stored)) == list(map(np.shape, own))
        replayed = bool(fits) and self._env.replay(history)
        if not self.statistics.write(state.get("statistics", [])):
            warn_lost(self.statistics.wrappers)
        if replayed:
            self._state = self._states.unflatten(state["state"])
            self._running = state["running"]
            return True
        _logger.warning("The environment cannot be brought back to where it was: it restarts.")
        warn_lost(self.statistics.remote_wrappers)  # Only a replay rebuilds these.
        self.restart()
        return False

    def restart(self, seed: GeneratorSeed = None) -> None:
        """Starts new episodes, with seeds that are drawn next, or else from `seed`."""
        if seed is not None:  # A worker resumes, and the checkpoint has nothing of its own.
            self._random.bit_generator.state = np.random.default_rng(seed).bit_generator.state
            warn_lost(self.statistics.wrappers | self.statistics.remote_wrappers)
        self._env.reset(int(self._random.integers(2**31)))
        self._state = self._states.zeros(self._env.batch_shape)
        self._running = np.zeros((self.num_envs, 2))  # Each episode's return and length so far.

    def _act_on_part(self, observation: Nest, state: Nest = None, **options: Any) -> Step:
        return self.actor.act(part_of(observation, self.policy.observation_spec), state, **options)

    def _count_episodes(self, rollout: dict[str, Nest]) -> None:
        valid = rollout["valid"]
        increments = np.empty((*valid.shape, 2))
        increments[..., 0], increments[..., 1] = rollout["reward"] * valid, valid
        totals = self._running + increments.cumsum(axis=0)
        counted = np.zeros(self._running.shape)
        for time, index in zip(*(rollout["terminated"] | rollout["truncated"]).nonzero()):
            total, length = totals[time, index] - counted[index]
            self.episodes.append((float(total), int(length)))
            counted[index] = totals[time, index]
        self._running = totals[-1] - counted


def _with_env_axis(layout: Layout, steps: Nest) -> Nest:
    """A single environment's steps `[T, ...]` as `[T, 1, ...]`."""
    if isinstance(steps, np.ndarray):  # Most fields, for which a walk would take far longer.
        return steps[:, None]
    return layout.map(lambda _, leaf: leaf[:, None], steps) if layout.specs else steps


def _explain_bad_step(policy: Policy, observation: Nest) -> NoReturn:
    """LiteRT only gives a NaN log-prob; the live policy says what is wrong."""
    require_finite(observation, "observation")
    policy.act(part_of(observation, policy.observation_spec))
    raise Diverged("The policy's log-prob is not finite: its weights have diverged.")


def env_id(env: object) -> str | None:
    """The id under which the environment, or the first of several, was made."""
    specs = (getattr(getattr(x, "unwrapped", x), "spec", None) for x in layers(env))
    return next(filter(None, (getattr(spec, "id", None) for spec in specs)), None)


def env_name(env: object) -> str:
    """Its id, or else the name of its class."""
    return env_id(env) or type([*layers(env)][-1]).__name__


def require_finite(values: Nest, name: str) -> None:
    """Raises `FloatingPointError` for a NaN or an infinity from the environment."""
    for leaf in map(np.asarray, tree.flatten(values)):
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            bad = leaf[~np.isfinite(leaf)][0]
            raise FloatingPointError(f"The environment gave a non-finite {name}: {bad}.")


def whole_observation(policy: Actor, offered: Nest) -> Nest:
    """The specs that an environment offers; the policy's own, if it declares all of them."""
    declared = policy.observation_spec
    part = part_of(offered, declared)
    require_same_spaces(declared, Layout(part, "observation"))
    require_mask_kept(offered, part)
    return declared if part == offered else offered


def require_mask_kept(whole: Nest, part: Nest) -> None:
    """A policy may do without any part of an observation but a mask, or a part of one."""
    kept = {path for path, _ in tree.flatten_with_path(part)}
    for path, _ in tree.flatten_with_path(whole):
        if MASK_KEY in path and path not in kept:
            raise ValueError(
                f"The environment's observation has {path_name(path)!r}, and the policy's does "
                "not, so it would take illegal actions. Add that to the policy's observation space."
            )


def require_same_spaces(ours: Nest, theirs: Layout) -> None:
    """Raises `ValueError` unless a policy's space is the environment's."""

    def essentials(spec: Spec) -> object:
        """Float dtypes, and the bounds of a box of observations, may differ harmlessly."""
        if not spec.is_continuous:
            return spec.shape, spec.low.tolist(), spec.high.tolist()
        if theirs.name == "observation":
            return spec.shape
        return spec.shape, *(bound.astype(np.float32).tolist() for bound in (spec.low, spec.high))

    first, second = (Layout(masks.two_valued(nest), theirs.name) for nest in (ours, theirs.nest))
    if first.map(essentials) != second.map(essentials):
        raise ValueError(
            f"The policy's {theirs.name} space is {ours}, but the environment's is {theirs.nest}."
        )
