"""Dispatches a varying number of jobs: choose one, then an amount within that job's limits.

One policy reads the jobs as a set, points at one, and takes the amount's bounds from the job that
it chose. The other has independent heads on a flat observation. Both train under PPO, and the
first then answers a curl request through the stand-in for TF Serving.
"""

import argparse
import json
import shlex
import subprocess
import tempfile

import gymnasium as gym
import keras
import numpy as np
import tree
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks
from tfpolicies.testing import StandInServer

SLOTS = 8


class Dispatch(gym.Env):
    """A job pays `price * amount - amount^2 / 2`, or nothing if the amount breaks its limits.

    The chosen job leaves the queue, and up to two new ones arrive. A shift has 20 steps.
    """

    observation_space = spaces.Dict(
        jobs=spaces.Dict(features=spaces.Box(0, 2, (SLOTS, 3)), valid=spaces.MultiBinary(SLOTS)),
        limits=spaces.Dict(amount=spaces.Box(0, 2, (SLOTS, 2, 1))),  # Low and high for each job.
        action_mask=spaces.Dict(job=spaces.MultiBinary(SLOTS)),  # Only the flat policy needs it.
    )
    action_space = spaces.Dict(job=spaces.Discrete(SLOTS), amount=spaces.Box(0, 2, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = np.zeros((SLOTS, 3), np.float32)  # Price, low and high.
        self.valid, self.time = np.zeros(SLOTS, np.int8), 0
        self.add_jobs(self.np_random.integers(1, SLOTS + 1))
        return self.observe(), {}

    def step(self, action):
        job, amount = int(action["job"]), action["amount"][0]
        price, low, high = self.jobs[job]
        is_legal = self.valid[job] and low <= amount <= high
        reward = float(price * amount - amount**2 / 2) if is_legal else 0.0
        self.jobs[job], self.valid[job], self.time = 0, 0, self.time + 1
        self.add_jobs(self.np_random.integers(0 if self.valid.any() else 1, 3))
        return self.observe(), reward, False, self.time == 20, {}

    def add_jobs(self, count):
        for slot in self.np_random.permutation(np.flatnonzero(self.valid == 0))[:count]:
            price, low, width = self.np_random.uniform([0, 0, 0.2], [2, 1, 1])
            self.jobs[slot], self.valid[slot] = (price, low, low + width), 1

    def observe(self):
        return {
            "jobs": {"features": self.jobs.copy(), "valid": self.valid.copy()},
            "limits": {"amount": self.jobs[:, 1:, None].copy()},
            "action_mask": {"job": self.valid.copy()},
        }


def structured_policy():
    return tfpolicies.ActorPolicy(
        Dispatch.observation_space,
        Dispatch.action_space,
        torso=networks.MLP((64,), "tanh"),
        head={"job": heads.Pointer("jobs")},
        preprocessors={"jobs": networks.SetEncoder(32)},
        depends_on={"amount": ["job"]},
        bounds_key="limits",
    )


def flat_policy():
    torso = networks.MLP((64, 64), "tanh")
    return tfpolicies.ActorPolicy(Dispatch.observation_space, Dispatch.action_space, torso)


def count_illegal(policy, count):
    """How many of `count` sampled actions, each for a queue of its own, the task would refuse."""
    env = Dispatch()
    queues = [env.reset(seed=seed)[0] for seed in range(count)]
    observations = tree.map_structure(lambda *leaves: np.stack(leaves), *queues)
    action = tree.map_structure(np.asarray, policy.actions(observations, seed=0))
    chosen, amount = (np.arange(count), action["job"]), action["amount"][:, 0]
    _, low, high = observations["jobs"]["features"][chosen].T
    return np.sum(
        ~((observations["jobs"]["valid"][chosen] == 1) & (low <= amount) & (amount <= high))
    )


def ask_with_curl(policy):
    observation, _ = Dispatch().reset(seed=0)
    row = {
        "/".join(("observation", *path)): leaf.tolist()
        for path, leaf in tree.flatten_with_path(observation)
    }
    with tempfile.TemporaryDirectory() as base_dir:
        tfpolicies.export(policy, base_dir)
        with StandInServer(base_dir, "dispatch") as server:
            url = f"{server.rest_url}/v1/models/dispatch:predict"
            command = ["curl", "--silent", "--fail", "--noproxy", "*", "--data", "@-", url]
            body = json.dumps({"instances": [row]})
            reply = subprocess.run(command, input=body, capture_output=True, text=True, check=True)
    print(f"{shlex.join(command)}\n{reply.stdout}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--checks", type=int, default=100_000, help="actions to check")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    keras.utils.set_random_seed(options.seed)
    policies = {"flat": flat_policy(), "structured": structured_policy()}
    for name, policy in policies.items():
        envs = [Dispatch() for _ in range(8)]
        learner = learners.PPO(
            policy, envs, options.seed, rollout_steps=128, batch_size=256, gamma=0.5,
            learning_rate=1e-3,
        )  # fmt: skip
        learner.learn(options.steps)
        returns = learners.evaluate(policy, Dispatch(), episodes=100, seed=1000)
        illegal = count_illegal(policy, options.checks)
        print(f"{name}: mean return {np.mean(returns):.2f}, {illegal} illegal in {options.checks}")
    ask_with_curl(policies["structured"])


if __name__ == "__main__":
    main()
