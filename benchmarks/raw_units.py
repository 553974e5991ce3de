"""The shortest Python program against `tfpolicies train`, on tasks in raw units.

python -m benchmarks.raw_units --seeds 1 2 3

`for_env` builds what the command does. The share is of the way from a new policy's return to its.
"""

import argparse
from typing import Any

import gymnasium
import keras
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

import tfpolicies
from tfpolicies import learners


class Warehouse(gymnasium.Env):
    """Order pallets for 40 days of a weekly demand near 4,000 units, and earn money."""

    observation_space = spaces.Box(0, 50_000, (3,))  # The stock, the forecast and the days left.
    action_space = spaces.Discrete(9)  # Pallets of 1,000 units.

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.stock, self.day, self.level = 2000.0, 0, self.np_random.uniform(2500, 5500)
        return self._observe(), {}

    def step(self, action: Any) -> Any:
        self.stock = min(self.stock + 1000 * action, 50_000)
        sold = min(self.stock, max(self.np_random.normal(self._forecast(), 500), 0))
        self.stock, self.day = self.stock - sold, self.day + 1
        profit = 25 * sold - 15_000 * action - 3 * self.stock
        return self._observe(), profit, self.day == 40, False, {}

    def _forecast(self) -> float:
        return self.level * (1 + 0.4 * np.sin(2 * np.pi * self.day / 7))

    def _observe(self) -> Any:
        return np.float32([self.stock, self._forecast(), 40 - self.day])


class Furnace(gymnasium.Env):
    """Hold a furnace near 1,300 kelvin with up to 2 megawatts. Errors cost thousandths."""

    observation_space = spaces.Box(0, 3000, (2,))  # The temperature and its target.
    action_space = spaces.Box(0, 2e6, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(1100, 1500, 2), 0
        return np.float32(self.state), {}

    def step(self, action: Any) -> Any:
        cooling = 0.04 * (self.state[0] - 300) + self.np_random.normal(0, 3)
        self.state[0], self.time = self.state[0] + 5e-5 * action[0] - cooling, self.time + 1
        error = abs(self.state[0] - self.state[1])
        return np.float32(self.state), -1e-5 * error, False, self.time == 50, {}


def cart_in_millimetres() -> gymnasium.Env:
    """CartPole with a position in millimetres from a wall, degrees, and rewards in thousands."""
    unit, origin = np.float32([1000, 1000, 57.3, 57.3]), np.float32([5000, 0, 90, 0])
    env = gymnasium.wrappers.TimeLimit(CartPoleEnv(), 500)
    space = spaces.Box(-np.inf, np.inf, (4,))
    env = gymnasium.wrappers.TransformObservation(env, lambda x: unit * x + origin, space)
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2500 * reward)


TASKS = {
    "warehouse": (Warehouse, learners.PPO, 60_000),
    "furnace": (Furnace, learners.SAC, 6000),
    "cart": (cart_in_millimetres, learners.PPO, 60_000),
}


def returns(name: str, seed: int) -> list[float]:
    """Greedy, over 100 episodes: before training, from the short program, and from the command."""
    make_env, kind, steps = TASKS[name]
    keras.utils.set_random_seed(seed)
    env = make_env()
    policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space)
    before = learners.evaluate(policy, env).mean()
    trained = kind(policy, env, seed), learners.for_env(make_env(), steps, seed=seed)
    return [before, *(learners.evaluate(x.learn(steps).policy, make_env()).mean() for x in trained)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    for name in options.tasks:
        each = np.array([returns(name, seed) for seed in options.seeds])
        before, python, command = each.mean(axis=0)
        print(
            f"{name}: new {before:.4g}, Python {python:.4g}, command {command:.4g}, share "
            f"{(python - before) / (command - before):.1%}; each seed: {each[:, 1:].tolist()}",
            flush=True,
        )


if __name__ == "__main__":
    main()
