"""Trains SBX's SAC on HalfCheetah and prints its score. Runs in the peers' environment."""

import json
import sys

import gymnasium
import numpy as np
import sbx


def main(steps: int, seed: int, episodes: int) -> None:
    model = sbx.SAC("MlpPolicy", "HalfCheetah-v5", seed=seed).learn(steps)
    monitor = model.get_env().envs[0]
    curve = zip(np.cumsum(monitor.get_episode_lengths()).tolist(), monitor.get_episode_rewards())
    env, returns = gymnasium.make("HalfCheetah-v5"), np.zeros(episodes)
    for episode in range(episodes):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            action, _ = model.predict(observation, deterministic=True)
            observation, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += reward
            ended = terminated or truncated
    print(json.dumps({"score": returns.mean(), "curve": list(curve)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
