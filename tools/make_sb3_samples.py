"""Writes the tiny Stable-Baselines3 agents of the tests, with what that library makes of them.

Run it from the project's root, in the environment of benchmarks/peers.txt. An agent's weights are
shaken and not trained. Beside each NAME.zip goes NAME.npz: observations as the environment gives
them, greedy actions, and the log-probs of other actions.
"""

import io
import pathlib
import tempfile
import zipfile
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common import torch_layers, vec_env

_OUT = pathlib.Path("tfpolicies/interop/testdata/sb3")
_ROWS = 8
_ACTIVATIONS = """CELU ELU GELU Hardswish Hardtanh Identity LeakyReLU Mish ReLU ReLU6 SELU SiLU
    Sigmoid Softplus Softsign Tanh""".split()
# These are functions, whose pickles hold paths of the machine that made them.
_SCHEDULES = ["lr_schedule", "clip_range", "exploration_schedule", "delta_std_schedule"]

_VECTOR = spaces.Box(-3, 5, (3,), np.float64)
_FORCE = spaces.Box(np.float32([-2, 0.5]), np.float32([1, 4]))
_PICTURE = spaces.Box(0, 255, (38, 45, 2), np.uint8)
# As pairs, so that the keys stay out of order.
_PARTS = [
    ("speed", _VECTOR),
    ("room", spaces.Discrete(3)),
    ("gears", spaces.MultiDiscrete([2, 3])),
    ("flags", spaces.MultiBinary(2)),
    ("counts", spaces.Box(0, 9, (2,), np.uint8)),
    ("board", spaces.Box(-1, 1, (2, 2))),
]


class Sample(NamedTuple):
    algorithm: Any
    observation: spaces.Space
    action: spaces.Space
    options: dict[str, Any]
    normalizer: dict[str, Any] | None = None
    uses_sde: bool = False
    policy: str = "Mlp"


class Wide(torch_layers.FlattenExtractor):
    """A user's own extractor."""


_SMALL: dict[str, Any] = {"net_arch": [5, 4]}
_LSTM = {"net_arch": [4], "lstm_hidden_size": 3, "n_lstm_layers": 2}
_CNN = {"features_extractor_kwargs": {"features_dim": 4}}
# fmt: off
_SAMPLES = {
    "ppo": Sample(PPO, _VECTOR, _FORCE, {"net_arch": {"pi": [5, 4], "vf": [2]}},
                  {"clip_obs": 0.8, "epsilon": 0.1}),
    "ppo_old": Sample(PPO, spaces.Discrete(5), spaces.MultiDiscrete([2, 4]), _SMALL),
    "ppo_linear": Sample(PPO, spaces.Dict(_PARTS), _FORCE, {"net_arch": [], "squash_output": True},
                         uses_sde=True, policy="MultiInput"),
    "ppo_pixels": Sample(PPO, spaces.Box(0, 255, (4, 5, 2), np.uint8), spaces.Discrete(3), _SMALL),
    "ppo_normalized_pixels": Sample(PPO, spaces.Box(0, 255, (2, 4, 5), np.uint8), _FORCE, _SMALL,
                                    {}),
    "a2c": Sample(A2C, _VECTOR, _FORCE, {**_SMALL, "use_expln": True, "full_std": False},
                  uses_sde=True),
    "trpo": Sample(TRPO, spaces.Dict([*_PARTS, ("camera", _PICTURE)]), spaces.MultiBinary(3),
                   {**_SMALL, "features_extractor_kwargs": {"cnn_output_dim": 3},
                    "share_features_extractor": False},
                   {"norm_obs_keys": ["speed", "counts"], "clip_obs": 100}, policy="MultiInput"),
    "masked": Sample(MaskablePPO, _VECTOR, spaces.MultiDiscrete([3, 4]), _SMALL, {}),
    "masked_flags": Sample(MaskablePPO, spaces.Dict(_PARTS), spaces.MultiBinary(2), _SMALL,
                           policy="MultiInput"),
    "lstm": Sample(RecurrentPPO, spaces.Dict([_PARTS[0], _PARTS[5]]), _FORCE, _LSTM,
                   policy="MultiInputLstm"),
    "sac": Sample(SAC, _VECTOR, _FORCE, {**_SMALL, "activation_fn": torch.nn.LeakyReLU}),
    "tqc": Sample(TQC, _VECTOR, _FORCE, {**_SMALL, "clip_mean": 0.3}, uses_sde=True),
    "td3": Sample(TD3, _VECTOR, _FORCE, {"net_arch": {"pi": [3] * 6, "qf": [2]}}),
    "ddpg": Sample(DDPG, _VECTOR, _FORCE, {**_SMALL, "activation_fn": torch.nn.ELU}),
    "dqn": Sample(DQN, _PICTURE, spaces.Discrete(4), _CNN, policy="Cnn"),
    "qrdqn": Sample(QRDQN, _VECTOR, spaces.Discrete(4), {**_SMALL, "n_quantiles": 3}, {}),
    "own_extractor": Sample(PPO, _VECTOR, _FORCE, {**_SMALL, "features_extractor_class": Wide}),
    "own_activation": Sample(PPO, _VECTOR, _FORCE, {**_SMALL, "activation_fn": torch.nn.PReLU}),
    "ars": Sample(ARS, _VECTOR, _FORCE, _SMALL),
}
# fmt: on


class Noise(gymnasium.Env):
    def __init__(self, sample: Sample) -> None:
        self.observation_space, self.action_space = sample.observation, sample.action

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), 0.0, False, False, {}


def make(sample: Sample) -> tuple[Any, Any]:
    """The agent, and its environment before any transposing."""
    sample.observation.seed(0)
    env: Any = vec_env.DummyVecEnv([lambda: Noise(sample)])
    if sample.normalizer is not None:
        env = vec_env.VecNormalize(env, **sample.normalizer)
        for _ in range(20):
            env.reset()
    options: dict[str, Any] = {"use_sde": True} if sample.uses_sde else {}
    if sample.algorithm in (SAC, TQC, TD3, DDPG, DQN, QRDQN):
        options["buffer_size"] = 2
    model = sample.algorithm(
        f"{sample.policy}Policy", env, policy_kwargs=dict(sample.options), seed=0, **options
    )
    model._setup_learn(0)
    for name, weight in model.policy.named_parameters():
        spread = 2 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.3
        shaken = torch.randn_like(weight)
        # Few values keep the large files small. The networks that do not act can be zeros.
        shaken = shaken.round() if weight.numel() > 1000 else shaken
        weight.data = spread * shaken * (not name.startswith(("q_net_target", "vf_")))
    return model, env


def record(model: Any, env: Any, sample: Sample) -> dict[str, np.ndarray]:
    """The rows are one sequence, with a restart in the middle."""
    batched = [
        gymnasium.vector.utils.batch_space(each, _ROWS)
        for each in (sample.observation, sample.action)
    ]
    for each in batched:
        each.seed(1)
    raw, others = (each.sample() for each in batched)
    parts = raw if isinstance(raw, dict) else {"": raw}
    found = {f"observation/{key}".strip("/"): value for key, value in parts.items()}
    seen = env.normalize_obs(raw) if sample.normalizer is not None else raw
    given, first = {}, np.arange(_ROWS) % 5 == 0
    if sample.algorithm is MaskablePPO:
        counts = getattr(sample.action, "nvec", [2, 2])
        mask = np.random.default_rng(0).random((_ROWS, sum(counts))) < 0.5
        np.put_along_axis(mask, others + np.cumsum([0, *counts[:-1]]), True, axis=1)
        given["action_masks"] = found["action_mask"] = mask
    tensors = model.policy.obs_to_tensor(seen)[0]
    if sample.algorithm is RecurrentPPO:
        state, greedy = None, []
        for row in range(_ROWS):
            one = {key: value[row] for key, value in seen.items()}
            action, state = model.predict(one, state, first[row : row + 1], deterministic=True)
            greedy.append(action)
        zeros = torch.zeros(model.policy.lstm_hidden_state_shape)
        distribution, _ = model.policy.get_distribution(
            tensors, (zeros, zeros), torch.tensor(1.0 * first).float()
        )
    else:
        greedy = model.predict(seen, deterministic=True, **given)[0]
    found |= {"greedy": np.array(greedy), "first": first, "action": others}

    if sample.algorithm in (DQN, QRDQN):
        values = (
            model.q_net(tensors) if sample.algorithm is DQN else model.quantile_net(tensors).mean(1)
        )
        return found | {"values": values.numpy()}
    if sample.algorithm in (TD3, DDPG):
        return found
    if sample.algorithm in (SAC, TQC):
        mean, log_std, more = model.actor.get_action_dist_params(tensors)
        distribution = model.actor.action_dist.proba_distribution(mean, log_std, **more)
    elif sample.algorithm is not RecurrentPPO:
        distribution = model.policy.get_distribution(tensors, **given)
    scored = model.policy.scale_action(others) if model.policy.squash_output else others
    found["log_prob"] = distribution.log_prob(torch.tensor(scored).float()).numpy()
    found["is_squashed"] = np.array(model.policy.squash_output)
    if isinstance(sample.action, spaces.Box):
        found["scale"] = distribution.distribution.stddev.numpy()
    return found


def save(model: Any, name: str) -> None:
    """As `model.save`, but deflated, and without the optimisers and the machine's description."""
    with tempfile.TemporaryFile() as file:
        model.save(file, exclude=_SCHEDULES)
        with zipfile.ZipFile(file) as whole:
            members = {each: whole.read(each) for each in ("data", "policy.pth")}
    if name == "ppo_old":  # A shared first layer, in PyTorch's format before 1.6.
        state = model.policy.state_dict()
        for old, new in (("policy_net.0", "shared_net.0"), ("policy_net.2", "policy_net.0")):
            state = {key.replace(old, new): value for key, value in state.items()}
        torch.save(state, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
        members["policy.pth"] = stream.getvalue()
    with zipfile.ZipFile(_OUT / f"{name}.zip", "w") as archive:
        for member, data in members.items():
            archive.writestr(zipfile.ZipInfo(member), data, zipfile.ZIP_DEFLATED)


@torch.no_grad()
def main() -> None:
    _OUT.mkdir(parents=True, exist_ok=True)
    for name, sample in _SAMPLES.items():
        model, env = make(sample)
        save(model, name)
        if sample.normalizer is not None:
            env.save(_OUT / f"{name}.pkl")
        if not name.startswith(("own_", "ars")):
            np.savez_compressed(_OUT / f"{name}.npz", **record(model, env, sample))
    points = torch.linspace(-8, 8, 33)
    curves = {name: getattr(torch.nn, name)()(points).numpy() for name in _ACTIVATIONS}
    np.savez_compressed(_OUT / "activations.npz", points=points.numpy(), **curves)


if __name__ == "__main__":
    main()
