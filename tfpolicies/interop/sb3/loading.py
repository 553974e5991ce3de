"""Builds a policy from a Stable-Baselines3 file."""

from __future__ import annotations

import itertools
import pathlib
from collections.abc import Callable
from typing import Literal, NamedTuple

import keras
import numpy as np

from tfpolicies import networks, values
from tfpolicies._system import compat, files, formats
from tfpolicies._system.notices import warn_once
from tfpolicies.interop.sb3 import archive, output_layers
from tfpolicies.interop.sb3 import weights as torch_layers
from tfpolicies.interop.sb3.archive import Agent, Statistics
from tfpolicies.interop.sb3.features import Features
from tfpolicies.interop.sb3.output_layers import Output
from tfpolicies.interop.sb3.weights import Weights
from tfpolicies.policies.actor import ActorPolicy
from tfpolicies.policies.policy import Policy
from tfpolicies.policies.q_policy import QPolicy
from tfpolicies.specs import Array


class _Family(NamedTuple):
    """Where one module's policy classes keep the weights that act.

    Attributes:
        root: The start of all their names.
        hidden: The `nn.Sequential`s of the hidden layers.
        last: The output layer; `None` if it is the last of `hidden`.
        output: Reads the output layer.
        activation: The default one.
    """

    root: str
    hidden: tuple[str, ...]
    last: str | None
    output: Callable[[Agent, Weights, str, int], Output]
    activation: str = "ReLU"


# Before version 1.8, the actor could share its first layers with the critic.
_ON_POLICY = ("mlp_extractor.shared_net", "mlp_extractor.policy_net")
_ACTOR_CRITIC = _Family("", _ON_POLICY, "action_net", output_layers.actor_critic, "Tanh")
_SOFT_ACTOR = _Family("actor.", ("actor.latent_pi",), "actor.mu", output_layers.soft_actor)
_FAMILIES = {
    "stable_baselines3.common.policies": _ACTOR_CRITIC,
    "stable_baselines3.ppo.policies": _ACTOR_CRITIC,
    "sb3_contrib.common.recurrent.policies": _ACTOR_CRITIC,
    "sb3_contrib.common.maskable.policies": _ACTOR_CRITIC._replace(output=output_layers.masked),
    "stable_baselines3.sac.policies": _SOFT_ACTOR,
    "sb3_contrib.tqc.policies": _SOFT_ACTOR,
    "stable_baselines3.td3.policies": _Family(
        "actor.", ("actor.mu",), None, output_layers.deterministic
    ),
    "stable_baselines3.dqn.policies": _Family(
        "q_net.", ("q_net.q_net",), None, output_layers.action_values
    ),
    "sb3_contrib.qrdqn.policies": _Family(
        "quantile_net.", ("quantile_net.quantile_net",), None, output_layers.mean_of_quantiles
    ),
}
_ALGORITHMS = "PPO, A2C, TRPO, MaskablePPO, RecurrentPPO, SAC, TQC, TD3, DDPG, DQN and QR-DQN"
_LSTM = "lstm_actor"


def load(
    path: files.PathLike,
    normalizer: files.PathLike | Literal[False] | None = None,
    *,
    channels_first: bool = False,
) -> Policy:
    """The policy of a trained agent, without its critics. Nothing in the files is run.

    Its greedy actions are those of `predict(..., deterministic=True)`.

    Args:
        path: What `model.save` wrote. The `.zip` may be left out.
        normalizer: What `VecNormalize.save` wrote, if the agent was trained under one. The policy
            then takes the environment's own observations. `False` imports such an agent without
            it, which is right if that had `norm_obs=False`.
        channels_first: Whether the environment's uint8 images are `(C, H, W)`, and not
            `(H, W, C)`. The file does not say which.

    Returns:
        An `ActorPolicy`, or a `QPolicy` for DQN and QR-DQN. That of MaskablePPO takes the
        observations of `learners.ActionMaskWrapper`.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: A file is damaged or too large, the agent's normalizer is missing, or it has
            a part that cannot be imported, such as a custom feature extractor.
    """
    model = files.expand(path)
    if not model.is_file() and pathlib.Path(f"{model}.zip").is_file():
        model = pathlib.Path(f"{model}.zip")
    agent, statistics = archive.read_agent(model), None
    if normalizer is not None and normalizer is not False:
        statistics = archive.read_statistics(files.expand(normalizer))
    with formats.reading(model, "cannot be imported", archive.reason):
        policy = _build(agent, statistics, channels_first)
    if agent.had_normalizer and normalizer is None:
        raise ValueError(
            f"{model} was trained under VecNormalize, and acts wrongly without its statistics. "
            "Give that file as the normalizer (--normalizer FILE). If it had norm_obs=False, pass "
            "normalizer=False (--normalizer none)."
        )
    if agent.uses_sde:
        warn_once(
            f"{model} explored with gSDE, which holds its noise for several steps. The policy has "
            "the same distribution in each step, but draws fresh noise; SmoothedPolicy carries it."
        )
    return policy


def _build(agent: Agent, statistics: Statistics | None, channels_first: bool) -> Policy:
    family = _FAMILIES.get(agent.policy_class.rpartition(".")[0])
    if family is None:
        raise ValueError(
            f"its policy class is {agent.policy_class}, and not a standard one of {_ALGORITHMS}"
        )
    weights, extractor = Weights(agent.weights), f"{family.root}features_extractor"
    if not agent.options.get("share_features_extractor", True) and not family.root:
        extractor = "pi_features_extractor"
    features = Features(
        agent, weights, extractor, statistics,
        channels_first=channels_first, is_masked=family.output is output_layers.masked,
    )  # fmt: skip
    hidden = [name for each in family.hidden for name in weights.members(each)]
    if not (family.last or hidden):
        raise ValueError(f"it has no layers in {family.hidden[0]}, as a standard network does")
    last = family.last or hidden.pop()
    torso, size = _torso(agent, weights, hidden, features, family.activation)
    head, kernel, bias, others = family.output(agent, weights, last, size)
    if isinstance(torso, networks.MLP):  # It has no layers, so the head reads the features.
        kernel = features.reordered(kernel)
        others = {name: features.reordered(x) if x.ndim > 1 else x for name, x in others.items()}
    acting = (family.root,) if family.root else (extractor, *family.hidden, last, "log_std", _LSTM)
    weights.require_all_read((*acting, "sde_features_extractor"))

    policy: Policy
    spaces = features.observation, agent.action
    if head is None:
        policy = QPolicy(values.DiscreteActionValues(*spaces, torso, **features.options))
        held = compat.held_layers(policy.critic)
        (layer,) = (each for each in held if isinstance(each, keras.layers.Dense))
        layer.set_weights([kernel, bias])
    else:
        policy = ActorPolicy(*spaces, torso, head, **features.options)
        head.dense.set_weights([kernel, bias])
        for name, value in others.items():
            getattr(head, name).assign(value)
    features.copy_statistics(policy)
    return policy


def _torso(
    agent: Agent, weights: Weights, hidden: list[str], features: Features, activation: str
) -> tuple[keras.Layer, int]:
    """Any LSTM and then the hidden layers, and the width of their output."""
    name = agent.options.get("activation_fn", f"torch.nn.{activation}")
    make_activation = torch_layers.activation_maker(name)
    cells: list[keras.Layer] = []
    layers: list[keras.Layer] = []
    size = features.size

    def in_our_order(kernel: Array) -> Array:
        return kernel if cells or layers else features.reordered(kernel)

    for depth in itertools.takewhile(lambda i: f"{_LSTM}.weight_ih_l{i}" in weights, range(100)):
        kernel = weights.take(f"{_LSTM}.weight_ih_l{depth}", None, size).T
        gates, size = kernel.shape[1], kernel.shape[1] // 4
        recurrent = weights.take(f"{_LSTM}.weight_hh_l{depth}", gates, size).T
        biases = [f"{_LSTM}.bias_{part}_l{depth}" for part in ("ih", "hh")]
        bias = sum(
            (weights.take(each, gates) for each in biases if each in weights), np.zeros(gates)
        )
        cells.append(torch_layers.lstm_cell(in_our_order(kernel), recurrent, bias))
    for each in hidden:
        kernel, bias = weights.linear(each, size)
        layers += [torch_layers.dense(in_our_order(kernel), bias), make_activation()]
        size = len(bias)
    network = keras.Sequential(layers) if layers else None
    if cells:
        return networks.Recurrent(cell=cells, after=network), size
    return network or networks.MLP(()), size
