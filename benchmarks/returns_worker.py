"""Trains one learner for `returns.py`, and prints its curve as JSON.

Arguments: the task, the seed, the steps, and NAME=VALUE changes to the defaults.
"""

import json
import sys
import time

import gymnasium
import numpy as np

import tfpolicies
from tfpolicies.cli.run_files import run_json

_EPISODES, _LAST_EPISODES = 2, 20
_CHUNK = 1250  # The steps between looks at the clock.


def mean_return(policy: tfpolicies.Policy, task: str, episodes: int) -> float:
    env, compiled = gymnasium.make(task), tfpolicies.CompiledPolicy(policy)
    returns = np.zeros(episodes)
    for episode in range(episodes):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            action = compiled.actions(observation, deterministic=True)
            observation, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += reward
            ended = terminated or truncated
    return float(returns.mean())


def main(task: str, seed: str, steps: str, *changes: str) -> None:
    """Trains what `tfpolicies train --env TASK --seed SEED --set CHANGE...` does.

    The clock is the process's own, since it may share its core. It starts with the process, and
    stands still for the scoring.
    """
    options = run_json.read_assignments(list(changes))
    learner = tfpolicies.learners.for_env(gymnasium.make(task), seed=int(seed), **options)
    curve, scoring = [], 0.0
    for step in [*range(_CHUNK, int(steps), _CHUNK), int(steps)]:
        learner.learn(max(step - learner.steps, 0))
        paused = time.process_time()
        minutes, is_last = (paused - scoring) / 60, step == int(steps)
        is_first_minute = minutes >= 1 and all(point["minutes"] < 1 for point in curve)
        if is_last or is_first_minute or step % 12_500 == 0:
            score = mean_return(learner.policy, task, _LAST_EPISODES if is_last else _EPISODES)
            curve.append({"steps": step, "minutes": minutes, "return": score})
            scoring += time.process_time() - paused
    print(json.dumps(curve))


if __name__ == "__main__":
    main(*sys.argv[1:])
