"""Clones people's Push-T demonstrations into chunks of actions, and improves a clone with PPO.

pip install --no-deps gym-pusht==0.1.8
pip install "pymunk<7" shapely opencv-python-headless pygame-ce
python -m benchmarks.pusht demonstrations.npz --out runs/pusht

The file holds Diffusion Policy's arrays `state`, `action` and `episode_ends`. Times are CPU time on
one thread. The settings were chosen with seed 0, on the task's episodes 0 to 299.
"""

import argparse
import itertools
import pathlib
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks, values

WINDOW, HORIZON, PLAY, TEMPERATURE = 2, 8, 4, 0.5
FEATURES, UNIT = 10, 32.0  # An action of 1 is so many pixels.
GOAL = np.array([0, 0, 256, 256, np.pi / 4])  # As a state, in which the agent does not matter.
EPISODES, FIRST_EPISODE = 200, 100_000
HEADS = {"mixture": heads.Mixture, "gaussian": heads.Gaussian}
# From the observations of all the episodes to their actions. It keeps its own state.
Act = Callable[[np.ndarray], np.ndarray]


def point(pair: np.ndarray) -> np.ndarray:
    """The first two columns as complex numbers, which a product turns."""
    return pair[..., 0] + 1j * pair[..., 1]


def pairs(*points: np.ndarray) -> np.ndarray:
    """Two columns for each complex number."""
    return np.stack(points, axis=-1).astype(np.complex64).view(np.float32)


def stem(state: np.ndarray) -> np.ndarray:
    """The direction of the T's axis."""
    return 1j * np.exp(1j * state[..., 4])


def features(state: np.ndarray) -> np.ndarray:
    """The agent, the goal and its direction in the block's frame; the last two also magnified."""
    block, axis = point(state[..., 2:]), stem(state)
    agent, goal = (point(state) - block) / axis, (point(GOAL[2:]) - block) / axis
    turn = stem(GOAL) / axis
    return pairs(agent, goal, turn, goal / (abs(goal) + 20), (turn - 1) / (abs(turn - 1) + 0.2))


class PushT(gymnasium.Wrapper):
    """An action is the target's offset from the agent, in the block's frame.

    The task's own reward grows with the goal's cover, and success ends it, so its sum would pay for
    failing. This pays for progress and for success, and keeps the task's `best` reward.
    """

    def __init__(self) -> None:
        super().__init__(gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state"))
        self.observation_space = spaces.Box(-np.inf, np.inf, (FEATURES,))
        self.action_space = spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, **options: Any) -> tuple[np.ndarray, dict]:
        self.state, _ = self.env.reset(**options)
        self.best = self.cover = 0.0
        return features(self.state), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        target = np.clip(self.state[:2] + pairs(UNIT * point(action) * stem(self.state)), 0, 512)
        self.state, cover, succeeded, truncated, _ = self.env.step(tuple(target.tolist()))
        reward = np.log((1.05 - self.cover) / (1.05 - cover)) + 2 * succeeded
        self.best, self.cover = max(self.best, cover), cover
        return features(self.state), reward, succeeded, truncated, {"is_success": succeeded}


def demonstrations(path: pathlib.Path, episodes: int, seed: int, mirror: bool) -> dict[str, Any]:
    """So many episodes, chosen at random; with `mirror`, each also reflected in the T's axis."""
    with np.load(path) as file:
        state, target, ends = file["state"], file["action"], file["episode_ends"]
    is_chosen = np.random.default_rng(seed).permutation(len(ends)) < episodes
    rows = np.flatnonzero(is_chosen.repeat(np.diff(ends, prepend=0)))
    logs = {
        "observation": features(state[rows]),
        "action": pairs(point(target - state[:, :2]) / stem(state) / UNIT)[rows],
    }
    if mirror:
        logs = {name: np.vstack([x, x * np.resize([1, -1], x.shape)]) for name, x in logs.items()}
    return {**logs, "terminated": np.resize(np.isin(rows, ends - 1), len(logs["action"]))}


def wrapped(network: tfpolicies.Policy, temperature: float = 1.0) -> tfpolicies.Policy:
    if temperature != 1:  # As a part of the policy, it goes into the exports too.
        network = tfpolicies.ExploringPolicy(network, temperature=temperature)
    return tfpolicies.ChunkedPolicy(tfpolicies.HistoryPolicy(network, WINDOW), PLAY)


def clone(logs: dict[str, Any], head: str, seed: int, updates: int) -> tfpolicies.Policy:
    """The network, from a window to a chunk."""
    keras.utils.set_random_seed(seed)
    network = tfpolicies.ActorPolicy(
        spaces.Box(-np.inf, np.inf, (WINDOW, FEATURES)),
        spaces.Box(-np.inf, np.inf, (HORIZON, 2)),
        networks.MLP((128, 128, 128), "gelu"),
        HEADS[head](scale="global", init_scale=0.5),
    )
    rate = keras.optimizers.schedules.CosineDecay(3e-3, updates)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.05, global_clipnorm=5.0)
    options = {"optimizer": optimizer, "held_out": 0, "noise_scale": 0.05}
    learners.Cloning(wrapped(network), logs, seed, **options).learn(updates)
    return network


def improve(network: tfpolicies.Policy, seed: int, steps: int) -> None:
    """Neither network has a memory of its own, so single steps will do for sequences."""
    keras.utils.set_random_seed(seed)
    policy = wrapped(network)
    critic = values.StateValue(policy.observation_spec, networks.MLP((128, 128), "gelu"))
    learners.PPO(
        policy, [PushT() for _ in range(64)], seed, critic=critic, sequence_length=1,
        rollout_steps=256, batch_size=1024, epochs=3, gamma=0.98, gae_lambda=0.9,
        normalize_rewards=False, learning_rate=2e-4, decay_steps=steps, target_kl=0.02,
    ).learn(steps)  # fmt: skip


def compiled(policy: tfpolicies.Policy, rows: int = EPISODES) -> Act:
    actor, random, state = tfpolicies.CompiledPolicy(policy, rows), np.random.default_rng(0), None

    def act(observations: np.ndarray) -> np.ndarray:
        nonlocal state
        action, _, state, _ = actor.act(observations, state, seed=random)
        return action

    return act


def from_onnx(policy: tfpolicies.Policy, path: pathlib.Path) -> Act:
    tfpolicies.export_onnx(policy, path, sample=True)
    session, random = onnxruntime.InferenceSession(path), np.random.default_rng(1)
    names = [each.name for each in session.get_inputs() if each.name.startswith("state/")]
    state = dict(zip(names, map(np.asarray, keras.tree.flatten(policy.initial_state(EPISODES)))))

    def act(observations: np.ndarray) -> np.ndarray:
        noise = random.standard_normal((EPISODES, policy.noise_size), np.float32)
        inputs = {"observation": observations, "first": np.zeros(EPISODES, bool), "noise": noise}
        action, *after = session.run(["action", *(f"next_{x}" for x in state)], inputs | state)
        state.update(zip(names, after))
        return action

    return act


def from_litert(policy: tfpolicies.Policy, path: pathlib.Path) -> Act:
    tfpolicies.export_litert(policy, path, batch_size=EPISODES)
    run, random = Interpreter(str(path)).get_signature_runner("sample"), np.random.default_rng(2)
    inputs = {name: np.zeros(x["shape"], x["dtype"]) for name, x in run.get_input_details().items()}

    def act(observations: np.ndarray) -> np.ndarray:
        inputs.update(observation=observations, seed=random.integers(2**63, size=(EPISODES, 2)))
        outputs = run(**inputs)
        inputs.update({name: x for name, x in outputs.items() if name.startswith("state/")})
        return outputs["action"]

    return act


def score(name: str, act: Act) -> None:
    """Plays the same fresh episodes, and prints their mean best reward and their successes."""
    envs = [PushT() for _ in range(EPISODES)]
    observations = np.stack([env.reset(seed=FIRST_EPISODE + i)[0] for i, env in enumerate(envs)])
    succeeded = np.zeros(EPISODES, bool)
    for _ in range(envs[0].env.spec.max_episode_steps):
        actions = act(observations)
        for i in np.flatnonzero(~succeeded):
            observations[i], _, succeeded[i], _, _ = envs[i].step(actions[i])
    best = np.array([env.best for env in envs])
    error = best.std(ddof=1) / EPISODES**0.5
    print(f"{name}: {best.mean():.3f} +- {error:.3f}, successes {succeeded.mean():.3f}", flush=True)


def ship(network: tfpolicies.Policy, out: pathlib.Path) -> None:
    """Scores the exports, each with noise of its own, and times one compiled step."""
    policy = wrapped(network, TEMPERATURE)
    score("ONNX", from_onnx(policy, out / "policy.onnx"))
    score("LiteRT", from_litert(policy, out / "policy.tflite"))
    act, observation = compiled(policy, 1), PushT().reset(seed=0)[0]
    act(observation)
    start = time.process_time()
    for _ in range(10_000):
        act(observation)
    print(f"a compiled step: {(time.process_time() - start) * 100:.0f} us", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demonstrations", type=pathlib.Path)
    parser.add_argument("--out", type=pathlib.Path, required=True, help="for the policies' files")
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--episodes", nargs="+", type=int, default=[206, 90])
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--mirror", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--ppo-steps", type=int, default=1_200_000, help="for the first clone")
    options = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    runs = itertools.product(options.heads, options.episodes, options.seeds)
    for index, (head, episodes, seed) in enumerate(runs):
        name, start = f"{head}-{episodes}-{seed}", time.process_time()
        logs = demonstrations(options.demonstrations, episodes, seed, options.mirror)
        network = clone(logs, head, seed, updates=110 * episodes)
        seconds = time.process_time() - start
        tfpolicies.save(wrapped(network), options.out / f"{name}.keras")
        score(f"{name}, {seconds:.0f} s", compiled(wrapped(network, TEMPERATURE)))
        if index == 0 and options.ppo_steps:
            ship(network, options.out)
            start = time.process_time()
            improve(network, seed, options.ppo_steps)
            seconds = time.process_time() - start
            tfpolicies.save(wrapped(network), options.out / f"{name}-ppo.keras")
            score(f"{name} after PPO, {seconds:.0f} s", compiled(wrapped(network, TEMPERATURE)))


if __name__ == "__main__":
    main()
