"""Improves a served policy from its own logs: serve, log, clone, estimate, publish.

A shop shows each visitor one of five offers, of which some are sold out. The first version picks
at random. Each later one is published only if the logs say that it is better. This uses the
stand-in, so it needs no Docker; with TF Serving only the URL would differ.
"""

import tempfile

import keras
import numpy as np
from absl import app, flags, logging
from gymnasium import spaces

import tfpolicies
from tfpolicies import learners, networks, offline, testing

_ROUNDS = flags.DEFINE_integer("rounds", 3, "How many times to try for a new version.")
_VISITORS = flags.DEFINE_integer("visitors", 6000, "In each round.")

OFFERS = 5
OBSERVATION = spaces.Dict(visitor=spaces.Box(-1, 1, (3,)), action_mask=spaces.MultiBinary(OFFERS))
TASTES = np.random.default_rng(0).normal(0, 2, (3, OFFERS))  # The policy never sees these.


def visitors(count, random):
    in_stock = random.random((count, OFFERS)) < 0.7
    in_stock[:, 0] = True
    return {"visitor": random.uniform(-1, 1, (count, 3)), "action_mask": in_stock}


def chance_of_a_sale(observation, action):
    liking = np.take_along_axis(observation["visitor"] @ TASTES, action[:, None], axis=1)[:, 0]
    return 1 / (1 + np.exp(1 - liking))


def serve(remote, count, random):
    """Logs what the estimate needs: above all, the log-prob of each action as it was drawn."""
    observation = visitors(count, random)
    step, version = remote.act_and_version(observation, seed=random)
    reward = random.random(count) < chance_of_a_sale(observation, step.action)
    rows = dict(observation=observation, action=step.action, log_prob=step.log_prob, reward=reward)
    return tfpolicies.TensorDict(rows), version


def next_version(logs):
    """Imitates the sales. Dividing by the propensity undoes the old policy's own leanings."""
    policy = tfpolicies.ActorPolicy(OBSERVATION, spaces.Discrete(OFFERS), networks.MLP((32,)))
    weights = logs["reward"] / np.exp(logs["log_prob"])
    learners.Cloning(policy, logs, weights=weights).learn(600)
    # It keeps exploring, so that its own logs can judge the version after it.
    return tfpolicies.ExploringPolicy(policy, epsilon=0.1, temperature=0)


def main(_):
    logging.set_verbosity(logging.WARNING)
    keras.utils.set_random_seed(0)
    random, seen = np.random.default_rng(1), []
    with tempfile.TemporaryDirectory() as base_dir:
        tfpolicies.export(tfpolicies.UniformPolicy(OBSERVATION, spaces.Discrete(OFFERS)), base_dir)
        with (
            testing.StandInServer(base_dir, "shop") as server,
            tfpolicies.RemotePolicy(server.grpc_url, "shop") as remote,
        ):
            for _ in range(_ROUNDS.value):
                logs, version = serve(remote, _VISITORS.value, random)
                sold = logs["reward"].mean()
                print(f"Version {version} sold to {sold:.3f} of its visitors.")

                # A policy looks too good on the rows that it learned from.
                to_learn, to_judge = logs.split(2)
                seen.append(to_learn)
                candidate = next_version(tfpolicies.TensorDict.concat(seen))
                result = offline.estimate(candidate, to_judge)
                many = visitors(100_000, random)
                truth = chance_of_a_sale(many, candidate.actions(many).numpy()).mean()
                print(f"  The candidate's estimate is {result}. In truth it is {truth:.3f}.")
                if result.low > sold:
                    tfpolicies.export(candidate, base_dir)
                print(
                    "  Published." if result.low > sold else "  Not clearly better, so kept back."
                )


if __name__ == "__main__":
    app.run(main)
