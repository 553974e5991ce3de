"""Trains one learner for `returns.py`, and prints its curve as JSON.

Arguments: the learner (ours, or SBX's SAC or CrossQ), the task, the seed, the steps, the minutes
after which to stop, and NAME=VALUE changes to our preset. SBX runs in the peers' environment.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

_EPISODES, _LAST_EPISODES = 2, 20
_CHUNK = 1250  # The steps between looks at the clock.

# A function that trains until a given step, and one that returns the greedy policy as it is now.
Agent = tuple[Callable[[int], object], Callable[[], Callable[[Any], Any]]]


def ours(task: str, seed: int, changes: list[str]) -> Agent:
    """What `tfpolicies train --env TASK --seed SEED --set CHANGE...` trains."""
    import tfpolicies
    from tfpolicies.cli.run_files import run_json

    options = run_json.read_assignments(changes)
    learner = tfpolicies.learners.for_env(gymnasium.make(task), seed=seed, **options)

    def snapshot() -> Callable[[Any], Any]:
        policy = tfpolicies.CompiledPolicy(learner.policy)
        return lambda observation: policy.actions(observation, deterministic=True)

    return lambda step: learner.learn(max(step - learner.steps, 0)), snapshot


def peer(algorithm: str, task: str, seed: int) -> Agent:
    import sbx

    model = getattr(sbx, algorithm)("MlpPolicy", task, seed=seed)
    return (
        lambda step: model.learn(step - model.num_timesteps, reset_num_timesteps=False),
        lambda: lambda observation: model.predict(observation, deterministic=True)[0],
    )


def mean_return(act: Callable[[Any], Any], task: str, episodes: int) -> float:
    env, returns = gymnasium.make(task), np.zeros(episodes)
    for episode in range(episodes):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            returns[episode] += reward
            ended = terminated or truncated
    return float(returns.mean())


def main(learner: str, task: str, seed: str, steps: str, minutes: str, *changes: str) -> None:
    # Ours has one core, which it may share; the peers have the machine to themselves.
    clock = time.process_time if learner == "ours" else time.perf_counter
    start, curve, scored_at = clock(), [], 0.0
    if learner == "ours":
        learn, snapshot = ours(task, int(seed), list(changes))
    else:
        learn, snapshot = peer(learner, task, int(seed))
    for step in [*range(_CHUNK, int(steps), _CHUNK), int(steps)]:
        learn(step)
        paused = clock()
        spent = (paused - start) / 60
        is_last = step == int(steps) or spent >= float(minutes)
        if is_last or step % 12_500 == 0 or spent - scored_at > 1:
            score = mean_return(snapshot(), task, _LAST_EPISODES if is_last else _EPISODES)
            curve.append({"steps": step, "minutes": spent, "return": score})
            start, scored_at = start + clock() - paused, spent
        if is_last:
            break
    print(json.dumps(curve))


if __name__ == "__main__":
    main(*sys.argv[1:])
