"""Builds the stored samples. When a format changes, add a directory and keep the old ones.

Run it with the oldest Keras that is supported, which cannot read every newer one's layers:

python -m tests.samples tests/testdata/NAME
"""

import contextlib
import json
import pathlib
import sys
from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks, values
from tfpolicies._core.layout import Layout
from tfpolicies.cli import planning
from tfpolicies.cli.run_files import score_json
from tfpolicies.heads import log_scale
from tfpolicies.learners.sac.embeddings import EmbeddedValue
from tfpolicies.networks.saver_names import SaverNames
from tfpolicies.runs.directory import Run
from tfpolicies.specs import Spec

BOX = spaces.Box(-1, 1, (2,))


def policies() -> dict[str, tfpolicies.Policy]:
    """With `critics`, they hold every class that a policy file can."""
    image = spaces.Box(0, 255, (4, 4, 1), np.uint8)
    masks = spaces.Dict(choice=spaces.MultiBinary(3))
    observed = spaces.Dict(x=BOX, image=image, action_mask=masks)
    head = {
        "gaussian": heads.Gaussian(),
        "clipped": heads.Gaussian(scale="global", squash=False),
        "flow": heads.Flow(hidden_sizes=(2,)),
        "spline": heads.Flow(hidden_sizes=(2,), coupling="spline", bins=2),
        "beta": heads.Beta(),
        "point": heads.Deterministic(),
        "choice": heads.Categorical(learned_temperature="global"),
    }
    action = dict.fromkeys(head, BOX) | {
        "choice": spaces.Discrete(3),
        "flags": spaces.MultiBinary(2),
    }
    torso = networks.Recurrent(2, "lstm", before=keras.Sequential([keras.layers.Dense(2)]))
    small = {"image": networks.ConvNet([(1, 3, 2)], 2)}
    mixed = tfpolicies.ActorPolicy(
        observed, action, torso, head, preprocessors=small, normalize=True
    )
    mixed.update_normalizer(observations(mixed))
    pair = {"now": BOX, "goal": BOX}
    encoder = tfpolicies.ActorPolicy(pair, BOX, networks.MLP((2,)), heads.Gaussian(scale="global"))
    decoder = tfpolicies.ActorPolicy(
        {"observation": pair, "latent": BOX}, BOX, networks.Recurrent(2)
    )
    latent = tfpolicies.LatentPolicy(
        encoder, decoder, 2, networks.Prior(["now"], networks.MLP((2,)))
    )
    return {
        "mixed": mixed,
        "latent": tfpolicies.SmoothedPolicy(latent),
        "uniform": tfpolicies.UniformPolicy(BOX, BOX),
        "constant": tfpolicies.ConstantPolicy(BOX, BOX, [0.25, -1]),
        "dependent": dependent(),
        "exploring": tfpolicies.PolicyWrapper(tfpolicies.ExploringPolicy(q_policy(), 0.25, 2)),
        "chunked": chunked(),
        "ranking": tfpolicies.ActorPolicy(
            BOX, spaces.MultiDiscrete([4, 4]), networks.MLP((2,)), heads.Ranking()
        ),
        "imported": imported(),
    }


def chunked() -> tfpolicies.Policy:
    window, chunk = spaces.Box(-1, 1, (2, 3)), spaces.Box(-1, 1, (4, 2))
    planner = tfpolicies.ActorPolicy(window, chunk, networks.MLP((4,)))
    return tfpolicies.ChunkedPolicy(tfpolicies.HistoryPolicy(planner, steps=2), play=2)


def imported() -> tfpolicies.Policy:
    """As an import from TF-Agents, which keeps the names that its clients use."""
    unread = {"0/reward": Spec()}
    names = SaverNames(["0/observation"], ["action"], [], "0/step_type", unread)
    torso = keras.Sequential([names, keras.layers.Dense(2)])
    return tfpolicies.ActorPolicy(BOX, spaces.Discrete(2), torso)


def dependent() -> tfpolicies.Policy:
    head = {
        "unit": heads.Pointer(hidden_size=2),
        "mixture": heads.Mixture(2),
        "log scale": log_scale.LogScaleGaussian(),
        "feature noise": log_scale.FeatureNoiseGaussian(),
    }
    observed = {
        "units": {"features": spaces.Box(-1, 1, (3, 2)), "valid": spaces.MultiBinary(3)},
        "limits": {"mixture": spaces.Box(-1, 1, (3, 2, 2))},
        "x": BOX,
    }
    return tfpolicies.ActorPolicy(
        observed, dict.fromkeys(head, BOX) | {"unit": spaces.Discrete(3)},
        networks.MLP((2,), rms_norm=True), head, preprocessors={"units": networks.SetEncoder(2)},
        encodings={"x": "raw"}, depends_on={"mixture": ["unit"]}, bounds_key="limits",
    )  # fmt: skip


def q_policy() -> tfpolicies.Policy:
    critic = values.DiscreteActionValues(BOX, spaces.Discrete(3), networks.MLP((2,)), dueling=True)
    return tfpolicies.QPolicy(critic, 0.5)


def critics() -> dict[str, Any]:
    """Those that no policy holds."""
    return {
        "state_value": values.StateValue(BOX, networks.Recurrent(2)),
        "shared_value": values.SharedValue(
            tfpolicies.ActorPolicy(BOX, BOX, networks.MLP((2,), "tanh"))
        ),
        "action_value": values.ActionValue(BOX, BOX, networks.MLP((2,), "tanh")),
        "embedded_value": EmbeddedValue.on(values.ActionValue(BOX, BOX, networks.MLP(())), 2, 0.5),
    }


def values_of(critic: Any) -> list[float]:
    given = [observations(critic)] * (2 if isinstance(critic, values.ActionValue) else 1)
    return critic(*given).numpy().tolist()


def learner(name: str, **sac_settings: Any) -> learners.Learner:
    env = gymnasium.make("Pendulum-v1")
    observed, action = env.observation_space, env.action_space
    policy = tfpolicies.ActorPolicy(observed, action, networks.MLP((2,), "tanh"), normalize=True)
    if name == "Cloning":
        logs = {"observation": observations(policy), "action": [[-1.0], [0.5]]}
        return learners.Cloning(policy, logs, held_out=0, xla=False)
    small = {"learning_starts": 0, "batch_size": 4, "capacity": 32, **sac_settings}
    if name == "embeddings":
        return learners.SAC(policy, env, embedding_width=2, rollout_steps=4, xla=False, **small)
    if name == "SAC":
        critic = values.ActionValue(observed, action, networks.MLP((2,)))
        return learners.SAC(policy, env, critic=critic, **small)
    critic = values.StateValue(observed, networks.MLP((2,)))
    return getattr(learners, name)(policy, env, critic=critic, rollout_steps=4, epochs=1, xla=False)


def default_learner(name: str) -> learners.Learner:
    """Built by lines that leave every setting, the critic and the scaling to the defaults."""
    env = gymnasium.make("Pendulum-v1")
    policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.MLP((2,)))
    return getattr(learners, name)(policy, env, xla=False)


def stacks() -> np.ndarray:
    """Six stacks of four frames, each of which has moved on by one."""
    return np.uint8(np.arange(6)[:, None, None] + np.arange(4)[:, None] + np.arange(512))


def observations(policy: Any) -> Any:
    def rows_of(spec: Any) -> np.ndarray:
        ramp = np.linspace(-0.9, 0.7, 2 * spec.size).reshape(2, *spec.shape)
        return (ramp if spec.is_continuous else np.ones_like(ramp)).astype(spec.dtype)

    return Layout(policy.observation_spec, "observation").map(rows_of)


def outputs(policy: Any) -> list[float]:
    """Two seeded steps, as one list of numbers."""
    first = policy.act(observations(policy), seed=1)
    second = policy.act(observations(policy), first.state, seed=2)
    leaves = tf.nest.flatten([step[:2] for step in (first, second)])
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in leaves]).tolist()


def write_large_pools(folder: pathlib.Path) -> None:
    """A pool with shared frames and priorities, and a checkpoint with its rows beside it."""
    pool = tfpolicies.ReplayPool({"stack": spaces.Box(0, 255, (4, 512), np.uint8)}, 4)
    pool.add_samples({"stack": stacks()})
    pool.set_priorities([2, 3, 4, 5], [0, 0, 3, 0])
    pool.save(folder / "pictures")
    trained = learner("SAC", incremental_checkpoints=True).learn(4)
    trained.save(folder / "incremental.zip")
    rewards = trained.pool.last_n_batch(4)["reward"].tolist()
    recorded = {"policy": outputs(trained.policy), "pool": rewards}
    (folder / "incremental.json").write_text(json.dumps(recorded) + "\n")


def write(folder: pathlib.Path) -> None:
    folder.mkdir()
    write_large_pools(folder)
    keras.utils.set_random_seed(0)
    recorded = {}
    for models, record in ((policies(), outputs), (critics(), values_of)):
        for name, model in models.items():
            for variable in model.trainable_variables:
                variable.assign(np.random.normal(0, 0.5, variable.shape))
            tfpolicies.save(model, folder / f"{name}.keras")
            recorded[name] = record(model)
    for name in ("SAC", "PPO", "TRPO", "Cloning", "embeddings"):
        trained = learner(name).learn(8)
        trained.save(folder / f"{name}.zip")
        recorded[name] = outputs(trained.policy)
        if name == "SAC":
            trained.pool.save(folder / "pool")
            recorded["pool"] = trained.pool.last_n_batch(8)["reward"].tolist()
            tfpolicies.export(trained.policy, folder / "export")
    with contextlib.ExitStack() as closing:
        planning.build({"env": "Pendulum-v1", "options": {}}, Run(folder), closing)[0].write(folder)
    score_json.write(Run(folder), 8, {"return": [1, 2], "length": [3, 4], "is_success": [0, 1]})
    (folder / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
