"""Plays one agent in Stable-Baselines3 for `imported.py`, and prints the result as JSON.

That library's own `load` would run the file's pickles. So the agent is made from the readable copy
of its options, and takes the tensors from PyTorch's reader for weights alone.
"""

import io
import json
import pathlib
import sys
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np

_OPTIONS = ("net_arch", "use_expln", "full_std", "clip_mean", "squash_output", "n_critics")


def play(
    act: Callable[[Any], Any], task: str, seeds: Iterable[int]
) -> tuple[list[float], list[np.ndarray]]:
    """Each episode's return, and its observations."""
    env, returns, episodes = gymnasium.make(task), [], []
    for seed in seeds:
        seen, total, ended = [env.reset(seed=seed)[0]], 0.0, False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(seen[-1]))
            seen.append(observation)
            total, ended = total + float(reward), terminated or truncated
        returns.append(total)
        episodes.append(np.array(seen))
    return returns, episodes


def agent(job: dict[str, Any]) -> Callable[[Any], Any]:
    import sb3_contrib
    import stable_baselines3
    import torch
    from stable_baselines3.common import vec_env

    with zipfile.ZipFile(job["model"]) as archive:
        data, tensors = json.loads(archive.read("data")), archive.read("policy.pth")
    stored = data["policy_kwargs"]
    options = {name: stored[name] for name in _OPTIONS if name in stored}
    if "activation_fn" in stored:  # Such as "<class 'torch.nn.modules.activation.ReLU'>".
        name = stored["activation_fn"].strip("'>").rpartition(".")[2]
        options["activation_fn"] = getattr(torch.nn, name)
    name = pathlib.Path(job["model"]).stem.partition("-")[0].upper()
    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    env = vec_env.DummyVecEnv([lambda: gymnasium.make(job["task"])])
    uses_sde = {"use_sde": True} if data["use_sde"] else {}
    model = algorithm("MlpPolicy", env, policy_kwargs=options, **uses_sde)
    model.policy.load_state_dict(torch.load(io.BytesIO(tensors), "cpu", weights_only=True))
    normalizer = vec_env.VecNormalize(env, norm_obs="normalizer" in job)
    if "normalizer" in job:
        mean, variance, normalizer.clip_obs, normalizer.epsilon = job["normalizer"]
        normalizer.obs_rms.mean, normalizer.obs_rms.var = np.array(mean), np.array(variance)
    torch.set_num_threads(1)
    return lambda x: model.predict(normalizer.normalize_obs(x), deterministic=True)[0]


def main(job: dict[str, Any]) -> None:
    act = agent(job)
    returns, (first, *_) = play(act, job["task"], range(job["episodes"]))
    actions = [act(observation).tolist() for observation in first]
    print(json.dumps({"returns": returns, "observations": first.tolist(), "actions": actions}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
