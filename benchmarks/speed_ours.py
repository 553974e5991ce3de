"""Our workloads, and the bare baselines that some of them are compared with."""

import atexit
import contextlib
import functools
import pathlib
import tempfile
from typing import Any

import gymnasium
import keras
import numpy as np
import speed_tasks
import tensorflow as tf
import worker
from gymnasium.spaces import Box

import tfpolicies
from tfpolicies import heads, learners, networks, offline, serving, testing, values
from tfpolicies.interop import sb3

VECTOR, IMAGE, ACTION = Box(-9, 9, (17,)), Box(0, 255, (84, 84, 4), np.uint8), Box(-1, 1, (6,))
POLICIES = {
    "gaussian": lambda: tfpolicies.ActorPolicy(VECTOR, ACTION),
    "flow": lambda: tfpolicies.ActorPolicy(VECTOR, ACTION, head=heads.Flow()),
    "recurrent": lambda: tfpolicies.ActorPolicy(VECTOR, ACTION, networks.Recurrent(256)),
    "image": lambda: tfpolicies.ActorPolicy(IMAGE, ACTION),
}
SB3_PPO = dict(
    gamma=0.99, learning_rate=3e-4, rollout_steps=2048, batch_size=64, entropy_cost=0,
    value_cost=0.5, normalize_rewards=False, target_kl=None,
)  # fmt: skip
SB3_SAC = dict(
    learning_rate=3e-4, batch_size=256, learning_starts=100, rollout_steps=1, updates=1, n_step=1,
    tau=0.005, temperature=1, actor_delay=1, weight_decay=0, recency=0, normalize_rewards=False,
)  # fmt: skip
FIRST_ROLLOUT = """
import gymnasium, tfpolicies
learner = tfpolicies.learners.for_env(gymnasium.make("CartPole-v1"), rollout_steps=2048)
tfpolicies.save(learner.learn(2048).policy, "policy.keras")
"""
SB3_AGENT = pathlib.Path(__file__).parents[1] / "tfpolicies/interop/testdata/sb3/sac.zip"
COMMAND = "train --env CartPole-v1 --steps 20480 --episodes 0 --out run"


def rows(space: Any, *batch_shape: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0, 9, (*batch_shape, *space.shape)).astype(space.dtype)


def compiled(kind: str) -> Any:
    policy = tfpolicies.CompiledPolicy(POLICIES[kind]())
    observation, state = rows(policy.observation_spec, 1), policy.initial_state(1) or None
    return worker.repeated(lambda: policy.act(observation, state), 100)


def plain(size: int) -> Any:
    policy, observations = POLICIES["gaussian"](), rows(VECTOR, size)

    def call() -> Any:
        actions, log_probs = policy.actions_and_log_probs(observations)
        return actions.numpy(), log_probs.numpy()

    return worker.repeated(call, 10)


def bare_model() -> keras.Model:
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(256, "relu")]
    return keras.Sequential([keras.Input((17,)), *layers, keras.layers.Dense(12)])


def bare_network() -> Any:
    model = bare_model()
    traced, observations = tf.function(lambda inputs: model(inputs)), rows(VECTOR, 4096)
    return worker.repeated(lambda: traced(observations).numpy(), 10)


def learn(kind: Any, env_id: str, torso: Any, steps: int) -> Any:
    """With Stable-Baselines3's networks and settings."""
    env = gymnasium.make(env_id)
    spaces = env.observation_space, env.action_space
    policy = tfpolicies.ActorPolicy(*spaces, torso, normalize=False)
    if kind is learners.SAC:
        critic, settings = values.ActionValue(*spaces, normalize=False), SB3_SAC
    else:
        torso = networks.MLP((64, 64), "tanh")
        critic, settings = values.StateValue(spaces[0], torso, normalize=False), SB3_PPO
    learner = kind(policy, env, critic=critic, **settings)
    return lambda: learner.learn(steps), steps


def ppo_in_batches(make_env: Any, sizes: dict[str, int], dtype: str | None = None) -> Any:
    envs = [make_env() for _ in range(sizes["envs"])]
    spaces = envs[0].observation_space, envs[0].action_space
    if make_env is speed_tasks.Pictures:
        reader = networks.ConvNet(units=512, dtype=dtype)
        policy = tfpolicies.ActorPolicy(*spaces, networks.MLP(()), preprocessors=reader)
        critic = values.SharedValue(policy)
    else:
        policy = tfpolicies.ActorPolicy(*spaces, networks.MLP((64, 64), "tanh"), normalize=False)
        critic = values.StateValue(spaces[0], networks.MLP((64, 64), "tanh"), normalize=False)
    settings = dict(
        rollout_steps=sizes["rollout"], batch_size=sizes["batch"], epochs=sizes["epochs"]
    )
    learner = learners.PPO(policy, envs, critic=critic, **SB3_PPO | settings)
    steps = sizes["envs"] * sizes["rollout"]
    return lambda: learner.learn(steps), steps


def small_sac(round_length: int) -> Any:
    """RLtools' defaults. It makes an update after every step, which is a round of 1."""
    env = gymnasium.make("Pendulum-v1")
    spaces = env.observation_space, env.action_space
    settings = SB3_SAC | dict(batch_size=100, learning_rate=1e-3, temperature=0.5)
    settings |= dict(rollout_steps=round_length, updates=round_length)
    learner = learners.SAC(
        tfpolicies.ActorPolicy(*spaces, networks.MLP((64, 64)), normalize=False), env,
        critic=values.ActionValue(*spaces, networks.MLP((64, 64)), normalize=False), **settings,
    )  # fmt: skip
    return lambda: learner.learn(1024), 1024


def full_pool(capacity: int) -> tuple[Any, dict[str, np.ndarray]]:
    scalar, flag = Box(-9, 9, ()), Box(0, 1, (), bool)
    fields = {"observation": VECTOR, "next_observation": VECTOR, "action": ACTION}
    fields |= {"reward": scalar, "terminated": flag, "truncated": flag}
    arrays = {name: np.ones((capacity, *each.shape), each.dtype) for name, each in fields.items()}
    pool = tfpolicies.ReplayPool(fields, capacity)
    pool.add_samples(arrays)
    return pool, arrays


def pool_batch() -> Any:
    pool, _ = full_pool(10**6)
    return worker.repeated(lambda: pool.random_batch(256), 100)


def numpy_batch() -> Any:
    arrays, random = full_pool(10**6)[1], np.random.default_rng(0)

    def call() -> Any:
        indices = random.integers(10**6, size=256)
        return {name: array[indices] for name, array in arrays.items()}

    return worker.repeated(call, 100)


def on_cart_pole(kind: Any, has_memory: bool, steps: int, **settings: Any) -> Any:
    """With sb3-contrib's networks, where an LSTM has 64 units."""
    env = speed_tasks.cart_pole()

    def torso() -> Any:
        layers = networks.MLP((64, 64), "tanh")
        return networks.Recurrent(64, "lstm", after=layers) if has_memory else layers

    policy = tfpolicies.ActorPolicy(
        env.observation_space, env.action_space, torso(), normalize=False
    )
    critic = values.StateValue(env.observation_space, torso(), normalize=False)
    learner = kind(policy, env, critic=critic, rollout_steps=steps, batch_size=128, **settings)
    return lambda: learner.learn(steps), steps


def default_sac(env: Any = None, **options: Any) -> Any:
    env = env or gymnasium.make("Pendulum-v1")
    learner = learners.for_env(env, algo="sac", decay=False, learning_starts=64, **options)
    return lambda: learner.learn(256), 256


def logs(policy: Any, size: int) -> dict[str, Any]:
    observations = rows(VECTOR, size) / 9
    step = policy.act(observations, seed=0)
    logged = dict(action=step.action, log_prob=step.log_prob, info=step.info)
    logged = tf.nest.map_structure(np.asarray, logged)
    return logged | {"observation": observations, "reward": np.ones(size)}


def estimate(is_bare: bool) -> Any:
    policy = POLICIES["gaussian"]()
    given = logs(policy, 65_536)
    if is_bare:
        return lambda: policy.log_probs(given["observation"], given["action"]), 65_536
    return lambda: offline.estimate(policy, given), 65_536


def cloning() -> Any:
    policy = POLICIES["gaussian"]()
    learner = learners.Cloning(policy, logs(policy, 25_600), batch_size=256)
    return lambda: learner.learn(100), 100


def bare_fit() -> Any:
    model, given = bare_model(), logs(POLICIES["gaussian"](), 25_600)
    model.compile("adam", "mse")
    targets = np.tile(given["action"], 2)
    return lambda: model.fit(given["observation"], targets, batch_size=256, verbose=0), 100


def exporting(export: Any) -> Any:
    policy, scratch = POLICIES["gaussian"](), tempfile.TemporaryDirectory()
    return lambda: export(policy, f"{scratch.name}/policy"), 1


def reloading() -> Any:
    scratch = tempfile.TemporaryDirectory()
    tfpolicies.save(sb3.load(SB3_AGENT), f"{scratch.name}/policy.keras")
    return lambda: tfpolicies.load(f"{scratch.name}/policy.keras"), 1


def served(where: str, size: int) -> Any:
    """`where` is "here", or the stand-in server's `rest_url` or `grpc_url`."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    tfpolicies.export(POLICIES["gaussian"](), folder)
    if where == "here":
        policy = serving.load_export(folder)
    else:
        server = stack.enter_context(testing.StandInServer(folder))
        policy = stack.enter_context(tfpolicies.RemotePolicy(getattr(server, where), "policy"))
    observations = rows(VECTOR, size)
    return worker.repeated(lambda: policy.act(observations), 5)


def sets(is_compiled: bool) -> Any:
    units = {"features": Box(-9, 9, (32, 8)), "valid": Box(1, 1, (32,))}
    readers = {"units": networks.SetEncoder(64)}
    policy = tfpolicies.ActorPolicy({"units": units}, ACTION, preprocessors=readers)
    actor = tfpolicies.CompiledPolicy(policy) if is_compiled else policy
    observation = {"units": {key: space.sample() for key, space in units.items()}}
    return worker.repeated(lambda: actor.act(observation), 20)


if __name__ == "__main__":
    worker.serve(
        {f"compiled {kind}": functools.partial(compiled, kind) for kind in POLICIES}
        | {
            f"{name} {size}": functools.partial(served, where, size)
            for name, where in {"export of": "here", "REST": "rest_url", "gRPC": "grpc_url"}.items()
            for size in (1, 4096)
        }
        | {
            "act": lambda: plain(1),
            "batch": lambda: plain(4096),
            "bare network": bare_network,
            "ppo": lambda: learn(learners.PPO, "CartPole-v1", networks.MLP((64, 64), "tanh"), 4096),
            "sac": lambda: learn(learners.SAC, "HalfCheetah-v5", networks.MLP(), 300),
            "pictures": lambda: ppo_in_batches(speed_tasks.Pictures, speed_tasks.PICTURES),
            "pictures in bfloat16": lambda: ppo_in_batches(
                speed_tasks.Pictures, speed_tasks.PICTURES, "mixed_bfloat16"
            ),
            "many": lambda: ppo_in_batches(speed_tasks.cart_pole, speed_tasks.MANY),
            "small sac": lambda: small_sac(1),
            "small sac in rounds": lambda: small_sac(16),
            "trpo": lambda: on_cart_pole(learners.TRPO, False, 2048, normalize_rewards=False),
            "recurrent ppo": lambda: on_cart_pole(learners.PPO, True, 128, target_kl=None),
            "default SAC": default_sac,
            "recurrent sac": lambda: default_sac(memory="gru"),
            "flow sac": lambda: default_sac(head="flow"),
            "priorities": lambda: default_sac(priority_exponent=0.6),
            "hindsight": lambda: default_sac(testing.BitFlipEnv(), hindsight="future"),
            "no hindsight": lambda: default_sac(testing.BitFlipEnv(), hindsight=None),
            "cloning": cloning,
            "Keras's fit": bare_fit,
            "estimate": lambda: estimate(is_bare=False),
            "bare log_probs": lambda: estimate(is_bare=True),
            "export": lambda: exporting(tfpolicies.export),
            "onnx": lambda: exporting(tfpolicies.export_onnx),
            "litert": lambda: exporting(tfpolicies.export_litert),
            "Keras's export": lambda: exporting(
                lambda _, path: bare_model().export(path, verbose=False)
            ),
            "compiled set": lambda: sets(is_compiled=True),
            "plain policy": lambda: sets(is_compiled=False),
            "import": lambda: (lambda: sb3.load(SB3_AGENT), 1),
            "loading it as ours": reloading,
            "first rollout": lambda: worker.in_new_process("-c", FIRST_ROLLOUT),
            "command": lambda: worker.in_new_process("-m", "tfpolicies", *COMMAND.split()),
            "pool": pool_batch,
            "bare indexing": numpy_batch,
        }
    )
