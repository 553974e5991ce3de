"""How far SAC's greedy return falls when it starts from a good Pendulum policy and fresh critics.

python -m tfpolicies train --env Pendulum-v1 --out runs/good
python -m benchmarks.warm_start runs/good/policy.keras --warmups 0 3000 --seeds 10 11 12
"""

import argparse
import itertools
from collections.abc import Iterator

import gymnasium
import numpy as np

import tfpolicies
from tfpolicies import learners

ENV = "Pendulum-v1"


def with_preset(path: str, seed: int, warmup: int, steps: int) -> learners.Learner:
    """What `tfpolicies train --env Pendulum-v1 --init PATH --steps STEPS` trains."""
    env, policy = gymnasium.make(ENV), tfpolicies.load(path)
    return learners.for_env(env, steps, seed=seed, policy=policy, critic_warmup=warmup)


def with_defaults(path: str, seed: int, warmup: int, _: int) -> learners.SAC:
    return learners.SAC(tfpolicies.load(path), gymnasium.make(ENV), seed, critic_warmup=warmup)


SETTINGS = {"preset": with_preset, "defaults": with_defaults}


def greedy_return(policy: tfpolicies.Policy, envs: gymnasium.vector.VectorEnv) -> float:
    """The mean over one episode in each environment, always from the same starts."""
    observations, _ = envs.reset(seed=1000)
    total, truncated = 0.0, np.zeros(1, bool)
    while not truncated.all():
        actions = np.asarray(policy.actions(observations, deterministic=True))
        observations, rewards, _, truncated, _ = envs.step(actions)
        total += rewards.mean()
    return total


def curve(learner: learners.SAC, steps: int, every: int) -> Iterator[float]:
    """The greedy return at the start, and after each `every` steps in which the actor may move."""
    envs = gymnasium.make_vec(ENV, 20, "sync")
    yield greedy_return(learner.policy, envs)
    learner.learn(learner.settings.critic_warmup)
    while learner.steps < steps:
        yield greedy_return(learner.learn(every).policy, envs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", help="a policy file for Pendulum")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--warmups", nargs="+", type=int, default=[0, 3000])
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--every", type=int, default=250, help="steps between evaluations")
    options = parser.parse_args()
    for seed, warmup, name in itertools.product(options.seeds, options.warmups, options.settings):
        learner = SETTINGS[name](options.policy, seed, warmup, options.steps)
        returns = list(curve(learner, options.steps, options.every))
        print(
            f"{name}, critic_warmup={warmup}, seed {seed}: start {returns[0]:.0f}, "
            f"worst {min(returns):.0f}, end {returns[-1]:.0f}; all: {[round(x) for x in returns]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
