"""What a run trains, as stored in its directory, and how to build it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import os
import pathlib
import sys
import warnings
from typing import TYPE_CHECKING, Any

import tfpolicies
from tfpolicies._system import files
from tfpolicies.cli import presets, run_file
from tfpolicies.cli.command import UserError

if TYPE_CHECKING:
    import gymnasium
    import keras

    from tfpolicies.learners import Learner
    from tfpolicies.specs import Nest, Space


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A stored recipe has every option, so that later presets and defaults cannot alter it."""

    env: str
    algo: str
    head: str | None
    seed: int
    options: presets.Preset

    def write(self, directory: pathlib.Path) -> None:
        data = {"format_version": run_file.FORMAT_VERSION, **dataclasses.asdict(self)}
        with files.atomic_path(directory / run_file.FILE) as scratch:
            scratch.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, directory: pathlib.Path) -> Recipe:
        return cls(**run_file.read(directory))

    def build(self, closing: contextlib.ExitStack | None = None) -> Learner:
        """The learner, with its policy and its environments, which `closing` will close."""
        import keras

        keras.utils.set_random_seed(self.seed)
        options, envs = self.options, []
        for _ in range(options["num_envs"]):
            envs.append(make_env(self.env))
            if closing is not None:
                closing.callback(envs[-1].close)
        observations, actions = envs[0].observation_space, envs[0].action_space
        policy = tfpolicies.ActorPolicy(
            observations,
            actions,
            self._torso(),
            self._heads(actions),
            normalize=options["normalize"],
            encodings=options["encodings"],
        )
        learner = self.learner_type()
        return learner(policy, envs, self.seed, critic=self._critic(policy), **self.settings())

    def learner_type(self) -> Any:
        return getattr(tfpolicies.learners, self.algo.upper())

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
        return tfpolicies.networks.MLP(sizes, activation, kernel_initializer=initializer)

    def _critic(self, policy: tfpolicies.ActorPolicy) -> keras.Layer:
        from tfpolicies.learners import compatibility, soft_values

        torso = self._torso()
        if self.algo == "sac":
            return soft_values.for_policy(policy, None).default_critic(torso)
        return tfpolicies.values.StateValue(
            policy.observation_spec, torso, **compatibility.critic_options(policy)
        )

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
            env = _make(env_id, options)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        hint = ""
        if isinstance(error, gymnasium.error.UnregisteredEnv) and ":" not in env_id:
            module = "ale_py" if env_id.startswith("ALE/") else "my_module"
            hint = f" If a package registers it, install that and name it: {module}:{env_id}."
        raise UserError(f"Cannot make the environment {env_id}: {error}{hint}") from None
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(env.close)
        specs.from_space(env.observation_space, "observation")
        specs.from_space(env.action_space, "action")
        env = ActionMaskWrapper(env) if offers_mask(env) else env
        on_failure.pop_all()
    return env


def _make(env_id: str, options: dict[str, Any]) -> gymnasium.Env:
    import gymnasium

    with contextlib.suppress(gymnasium.error.UnregisteredEnv):
        return gymnasium.make(env_id, **options)
    # Atari's ids, with `ALE/` or without, exist only once their package has been imported.
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("ale_py")
    return gymnasium.make(env_id, **options)
