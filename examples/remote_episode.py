"""Plays an episode through a server, over REST and gRPC, and compares it with the local policy.

The policy is recurrent, its action is nested, and part of the action is masked. The server
holds nothing between calls: the state, the mask and the seed all travel with each request.
This uses the stand-in, so it needs no Docker; with TF Serving only the URLs would differ.
"""

import tempfile

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tfpolicies
from tfpolicies import networks
from tfpolicies.testing import StandInServer


class Courier(gym.Env):
    """Drive to a depot that is shown only at the start, in a gearbox that shifts by one."""

    observation_space = spaces.Dict(
        position=spaces.Box(-5, 5, (2,)),
        depot=spaces.Box(-1, 1, (2,)),
        action_mask=spaces.Dict(gear=spaces.MultiBinary(4)),
    )
    action_space = spaces.Dict(steer=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(4))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.depot = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.position, self.gear, self.time = np.zeros(2, np.float32), 0, 0
        return self.observe(), {}

    def step(self, action):
        if abs(action["gear"] - self.gear) > 1:
            raise ValueError(f"Cannot shift from gear {self.gear} to {action['gear']}.")
        self.gear = int(action["gear"])
        self.position = self.position + 0.05 * self.gear * action["steer"]
        self.time += 1
        reward = -float(np.linalg.norm(self.position - self.depot))
        return self.observe(), reward, False, self.time == 30, {}

    def observe(self):
        return {
            "position": self.position,
            "depot": self.depot * (self.time == 0),
            "action_mask": {"gear": (abs(np.arange(4) - self.gear) <= 1).astype(np.int8)},
        }


def play(policy):
    """One episode's actions and return. Any kind of policy will do."""
    env = Courier()
    observation, _ = env.reset(seed=0)
    state, actions, total, done = None, [], 0.0, False
    while not done:
        step = policy.act(observation, state, seed=len(actions))
        action = {key: np.asarray(part) for key, part in step.action.items()}
        observation, reward, terminated, truncated, _ = env.step(action)
        state, total, done = step.state, total + reward, terminated or truncated
        actions.append(action)
    return actions, total


def main():
    policy = tfpolicies.ActorPolicy(
        Courier.observation_space, Courier.action_space, torso=networks.Recurrent(16)
    )
    expected, total = play(policy)
    print(f"local: {len(expected)} steps, return {total:.4f}")

    with tempfile.TemporaryDirectory() as base_dir:
        tfpolicies.export(policy, base_dir)
        with StandInServer(base_dir, "courier") as server:
            for url in (server.rest_url, server.grpc_url):
                with tfpolicies.RemotePolicy(url, "courier") as remote:
                    actions, total = play(remote)
                for action, wanted in zip(actions, expected, strict=True):
                    np.testing.assert_array_equal(action["gear"], wanted["gear"])
                    np.testing.assert_allclose(action["steer"], wanted["steer"], atol=1e-5)
                print(f"{url}: {len(actions)} steps, return {total:.4f}, the same actions")


if __name__ == "__main__":
    main()
