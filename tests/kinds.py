"""Tries each kind of policy with each learner. The contract suite has the formats.

`python -m tests.kinds` writes the results into the manual's table.
"""

import pathlib
from collections.abc import Callable
from typing import Any

import gymnasium
import keras
import numpy as np
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks, values

PAGE = pathlib.Path(__file__).absolute().parent.parent / "docs" / "policies.md"

_FORCE, _CHOICE = spaces.Box(-1, 3, (2,)), spaces.Discrete(3)
_PLAIN = {"x": spaces.Box(-5, 5, (2,))}
_WINDOW = {"x": spaces.Box(-5, 5, (2, 2))}
_MASKED = {**_PLAIN, "action_mask": spaces.MultiBinary(3)}
_UNITS = spaces.Dict(features=spaces.Box(-1, 1, (3, 2)), valid=spaces.MultiBinary(3))
_PARTIAL = "Only part of the observation"
# What the environment shows under each key but "x".
_SHOWN = {
    "action_mask": np.int8([1, 0, 1]),
    "limits": np.float32([[0, -1], [2, 1]]),
    "units": {"features": np.eye(3, 2, dtype=np.float32), "valid": np.int8([1, 1, 0])},
}


def _actor(observed: Any, action: Any, head: Any = None, **options: Any) -> tfpolicies.Policy:
    torso = options.pop("torso", networks.MLP((4,), "tanh"))
    return tfpolicies.ActorPolicy(observed, action, torso, head, **options)


def _dependent() -> tfpolicies.Policy:
    return _actor(
        {"units": _UNITS, **_PLAIN},
        spaces.Dict(unit=_CHOICE, force=_FORCE),
        {"unit": heads.Pointer(hidden_size=4)},
        preprocessors={"units": networks.SetEncoder(4)},
        depends_on={"force": ["unit"]},
    )


def _latent() -> tfpolicies.Policy:
    decoder = _actor({"observation": _PLAIN, "latent": _CHOICE}, _FORCE)
    return tfpolicies.LatentPolicy(_actor(_PLAIN, _CHOICE), decoder, hold=2)


KINDS: dict[str, Callable[[], tfpolicies.Policy]] = {
    "Gaussian, flow and Beta heads": lambda: _actor(
        _PLAIN,
        spaces.Tuple([_FORCE] * 3),
        (heads.Gaussian(), heads.Flow(couplings=1, hidden_sizes=(4,)), heads.Beta()),
    ),
    "`Gaussian(squash=False)`": lambda: _actor(_PLAIN, _FORCE, heads.Gaussian(squash=False)),
    "`Mixture`": lambda: _actor(_PLAIN, _FORCE, heads.Mixture(2)),
    "`Deterministic`": lambda: _actor(_PLAIN, _FORCE, heads.Deterministic()),
    "A masked choice, with memory": lambda: _actor(_MASKED, _CHOICE, torso=networks.Recurrent(4)),
    "A pointer, and an amount that depends on it": _dependent,
    "`Ranking`": lambda: _actor(_MASKED, spaces.MultiDiscrete([3, 3]), heads.Ranking()),
    _PARTIAL: lambda: _actor(_PLAIN, _FORCE),
    "Bounds from the observation": lambda: _actor(
        {"limits": spaces.Box(-1, 3, (2, 2)), **_PLAIN}, _FORCE, bounds_key="limits"
    ),
    "`LatentPolicy`": _latent,
    "Windows: `HistoryPolicy`": lambda: tfpolicies.HistoryPolicy(_actor(_WINDOW, _FORCE)),
    "Chunks: `ChunkedPolicy`": lambda: tfpolicies.ChunkedPolicy(
        tfpolicies.HistoryPolicy(_actor(_WINDOW, spaces.Box(-1, 3, (3, 2)))), play=2
    ),
    "`SmoothedPolicy`": lambda: tfpolicies.SmoothedPolicy(_actor(_PLAIN, _FORCE)),
    "`ExploringPolicy` of a choice": lambda: tfpolicies.ExploringPolicy(
        _actor(_MASKED, _CHOICE), 0.2
    ),
    "`ExploringPolicy` of floats": lambda: tfpolicies.ExploringPolicy(_actor(_PLAIN, _FORCE), 0.2),
    "`QPolicy`": lambda: tfpolicies.QPolicy(
        values.DiscreteActionValues(_MASKED, _CHOICE, networks.MLP((4,), "tanh"))
    ),
}


class _Env(gymnasium.Env):
    """Has a policy's spaces and any more leaves, random rewards, and episodes of four steps."""

    def __init__(self, policy: tfpolicies.Policy, **more: Any) -> None:
        self.observation_space = policy.observation_spec | more
        self.action_space = policy.action_spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._time += 1
        return self._observe(), self.np_random.normal(), self._time == 4, False, {}

    def _observe(self) -> dict[str, Any]:
        shown = {**_SHOWN, "x": self.np_random.uniform(-5, 5, 2).astype(np.float32)}
        return {key: shown[key] for key in self.observation_space}


def _logs(policy: tfpolicies.Policy, env: _Env) -> dict[str, Any]:
    """One episode of a policy with other weights."""
    shown = [env.reset(seed=seed)[0] for seed in range(4)]
    observations = keras.tree.map_structure(lambda *rows: np.stack(rows), *shown)
    seen = {key: observations[key] for key in policy.observation_spec}
    step = learners.clone(policy, reinitialize=True).act(seen, seed=0)
    return {"observation": observations, **step._asdict(), "first": np.arange(4) == 0}


_SMALL = {"rollout_steps": 8, "batch_size": 8, "xla": False}
_LEARNERS: dict[str, Callable[[tfpolicies.Policy, _Env], learners.Learner]] = {
    "PPO": lambda policy, env: learners.PPO(policy, env, epochs=1, **_SMALL),
    "TRPO": lambda policy, env: learners.TRPO(policy, env, epochs=1, **_SMALL),
    "SAC": lambda policy, env: learners.SAC(policy, env, learning_starts=0, capacity=8, **_SMALL),
    "Cloning": lambda policy, env: learners.Cloning(
        policy, _logs(policy, env), held_out=0, xla=False
    ),
}


def learners_of(kind: str) -> dict[str, learners.Learner | None]:
    """Each learner around one policy of this kind; `None` where the constructor refuses it."""
    keras.utils.set_random_seed(0)
    policy, found = KINDS[kind](), dict.fromkeys(_LEARNERS)
    more = {"units": _UNITS} if kind == _PARTIAL else {}
    for name, make in _LEARNERS.items():
        try:
            found[name] = make(policy, _Env(policy, **more))
        except ValueError as error:
            if not str(error).startswith(name):
                raise
    return found


def row(kind: str) -> str:
    """The table's line for one kind."""
    return _line(kind, *("yes" if each else "refused" for each in learners_of(kind).values()))


def header() -> list[str]:
    """The table's first two lines."""
    names = ["policy", *_LEARNERS]
    return [_line(*names), "|---" * len(names) + "|"]


def table() -> list[str]:
    """The lines that the manual has now."""
    text = PAGE.read_text("utf-8")
    return text[text.index("| policy | PPO |") :].partition("\n\n")[0].splitlines()


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    old, new = "\n".join(table()), "\n".join([*header(), *map(row, KINDS)])
    PAGE.write_text(PAGE.read_text("utf-8").replace(old, new), "utf-8")
