"""What a run trains, as stored in its directory, and how to build it."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
import sys
import warnings
from typing import TYPE_CHECKING, Any

import tfpolicies
from tfpolicies._system import files
from tfpolicies.cli import presets
from tfpolicies.cli.command import UserError

if TYPE_CHECKING:
    import gymnasium
    import keras

    from tfpolicies.learners import Learner
    from tfpolicies.specs import Nest, Space

FILE = "run.json"
FORMAT_VERSION = 1
HEADS = ("gaussian", "beta", "flow", "spline", "categorical", "bernoulli")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A stored recipe has every option, so that later presets and defaults cannot alter it."""

    env: str
    algo: str
    head: str | None
    seed: int
    options: presets.Preset

    def write(self, directory: pathlib.Path) -> None:
        data = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        with files.atomic_path(directory / FILE) as scratch:
            scratch.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, directory: pathlib.Path) -> Recipe:
        path = directory / FILE
        if not path.is_file():
            raise UserError(f"{directory} is not a run of `tfpolicies train`: it has no {FILE}.")
        try:
            data = dict(json.loads(path.read_bytes()))
            version = data.pop("format_version")
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{path} has the newer format version {version}; upgrade tfpolicies."
                )
            return cls(**data)
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{path} is damaged: {error}") from None

    def build(self) -> Learner:
        """The learner, with its policy and environments."""
        import keras

        keras.utils.set_random_seed(self.seed)
        options, envs = self.options, [make_env(self.env) for _ in range(self.options["num_envs"])]
        observations, actions = envs[0].observation_space, envs[0].action_space
        policy = tfpolicies.ActorPolicy(
            observations,
            actions,
            self._torso(),
            self._heads(actions),
            normalize=options["normalize"],
        )
        learner = getattr(tfpolicies.learners, self.algo.upper())
        return learner(policy, envs, self.seed, critic=self._critic(policy), **self.settings())

    def settings(self) -> dict[str, Any]:
        """The options that go to the learner."""
        own = (*presets.NETWORK_OPTIONS, *presets.RUN_OPTIONS)
        decay = {"decay_steps": self.options["steps"]} if self.options["decay"] else {}
        return {name: value for name, value in self.options.items() if name not in own} | decay

    def _torso(self) -> keras.Layer:
        import keras

        initializer = (
            "glorot_uniform" if self.algo == "sac" else keras.initializers.Orthogonal(2**0.5)
        )
        sizes, activation = self.options["hidden_sizes"], self.options["activation"]
        sizes = [sizes] if isinstance(sizes, int) else sizes
        return tfpolicies.networks.MLP(sizes, activation, kernel_initializer=initializer)

    def _critic(self, policy: tfpolicies.ActorPolicy) -> keras.Layer:
        from tfpolicies.learners import soft_values

        torso, normalize = self._torso(), self.options["normalize"]
        if self.algo == "sac":
            return soft_values.for_policy(policy, None).default_critic(torso)
        return tfpolicies.values.StateValue(policy.observation_spec, torso, normalize=normalize)

    def _heads(self, action_space: Space) -> Nest:
        """The chosen head on the leaves of its kind; on all, to be refused, if there are none."""
        from tfpolicies._core.layout import Layout

        heads, layout = tfpolicies.heads, Layout(action_space, "action")
        scale = "predicted" if self.algo == "sac" else "global"
        scales = {"scale": scale, "init_scale": self.options["init_scale"]}
        makers = {
            "gaussian": lambda: heads.Gaussian(**scales),
            "flow": lambda: heads.Flow(**scales),
            "spline": lambda: heads.Flow(coupling="spline", **scales),
            "beta": heads.Beta,
            "categorical": heads.Categorical,
            "bernoulli": heads.Bernoulli,
        }
        continuous = self.head not in ("categorical", "bernoulli")
        make = makers[self.head or "gaussian"]
        if self.head and not any(spec.is_continuous == continuous for spec in layout.specs):
            return make()
        return layout.map(lambda spec: make() if spec.is_continuous == continuous else None)


def make_env(env_id: str, **options: Any) -> gymnasium.Env:
    """The environment, with its action mask moved into the observation if it has one."""
    import gymnasium

    from tfpolicies import specs
    from tfpolicies.environments.mask_wrapper import ActionMaskWrapper, offers_mask

    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As `python -m` does, for a module beside the user.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # An outdated version warns, and then raises the same.
            env = gymnasium.make(env_id, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Cannot make the environment {env_id}: {error}") from None
    specs.from_space(env.observation_space, "observation")
    specs.from_space(env.action_space, "action")
    return ActionMaskWrapper(env) if offers_mask(env) else env
