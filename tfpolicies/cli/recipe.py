"""What a run trains, as stored in its directory, and how to build it."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
from typing import TYPE_CHECKING, Any

import tfpolicies
from tfpolicies.cli import policy_source, presets, run_file
from tfpolicies.cli.command import UserError
from tfpolicies.cli.task import Task, close_processes, make_env, make_processes, takes_mask

if TYPE_CHECKING:
    import gymnasium
    import keras

    from tfpolicies.learners import Evaluation, Learner
    from tfpolicies.specs import Nest, Path, Space

# A cell is as wide as the first hidden layer, or this if there is none.
_CELL_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A stored recipe has every option, so that later presets and defaults cannot alter it."""

    env: str
    algo: str
    head: str | None
    seed: int
    options: presets.Preset
    # The rest of the `Task`.
    env_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: list[str] = dataclasses.field(default_factory=list)
    observation_keys: list[str] = dataclasses.field(default_factory=list)
    imports: list[str] = dataclasses.field(default_factory=list)
    # Where the first policy came from, if it was not new. The run keeps a copy.
    init: str | None = None

    @property
    def task(self) -> Task:
        return Task(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Task)})

    def write(self, directory: pathlib.Path) -> None:
        run_file.write(directory, dataclasses.asdict(self))

    @classmethod
    def read(cls, directory: pathlib.Path) -> Recipe:
        return cls(**run_file.read(directory))

    def build(
        self, closing: contextlib.ExitStack | None = None, directory: pathlib.Path | None = None
    ) -> Learner:
        """The learner, with its policy and its environments, which `closing` will close."""
        import keras

        keras.utils.set_random_seed(self.seed)
        closing, count = closing or contextlib.ExitStack(), self.options["num_envs"]
        given = None if self.init is None else self._load_init(self.init, directory)
        masked = given is None or takes_mask(given.observation_spec)
        envs: Any
        if self.options["processes"]:
            envs = make_processes(self.task, count, masked)
            closing.callback(close_processes, envs)
            spaces = envs.single_observation_space, envs.single_action_space
        else:
            envs = [self._open_env(closing, masked) for _ in range(count)]
            spaces = envs[0].observation_space, envs[0].action_space
        policy = self.make_policy(*spaces) if given is None else given
        learner = self.learner_type()
        return learner(policy, envs, self.seed, critic=self._critic(policy), **self.settings())

    def make_policy(
        self, observations: Space, actions: Space, directory: pathlib.Path | None = None
    ) -> tfpolicies.Policy:
        """The policy before training. `directory` is the run's, which may hold a copy of `init`."""
        if self.init is not None:
            return self._load_init(self.init, directory)
        return tfpolicies.ActorPolicy(
            observations,
            actions,
            self._torso(self.options["memory"]),
            self._heads(actions),
            normalize=self.options["normalize"],
            magnify_sparse=self.options["magnify_sparse"],
            encodings=self.options["encodings"],
            depends_on=_amounts_after_choices(actions) if self.algo == "sac" else None,
        )

    def callbacks(
        self, closing: contextlib.ExitStack, policy: tfpolicies.Policy
    ) -> list[Evaluation]:
        """The evaluation, if the run has one, on an environment that `closing` will close."""
        every, episodes, stop_at = (
            self.options[n] for n in ("eval_every", "eval_episodes", "stop_at")
        )
        if every is None:
            if stop_at is not None:
                raise UserError("stop_at needs --eval-every. To drop it, pass --set stop_at=none.")
            return []
        env = self._open_env(closing, takes_mask(policy.observation_spec))
        return [
            tfpolicies.learners.Evaluation(env, every=every, episodes=episodes, stop_at=stop_at)
        ]

    def learner_type(self) -> Any:
        return getattr(tfpolicies.learners, self.algo.upper())

    def settings(self) -> dict[str, Any]:
        """The options that go to the learner."""
        own = (*presets.NETWORK_OPTIONS, *presets.RUN_OPTIONS)
        decay = {"decay_steps": self.options["steps"]} if self.options["decay"] else {}
        return {name: value for name, value in self.options.items() if name not in own} | decay

    def _load_init(self, init: str, directory: pathlib.Path | None) -> tfpolicies.Policy:
        copy = None if directory is None else directory / policy_source.INIT
        path = copy if copy is not None and copy.is_file() else pathlib.Path(init)
        return policy_source.load(policy_source.find(path), self.imports)

    def _open_env(self, closing: contextlib.ExitStack, masked: bool) -> gymnasium.Env:
        return closing.enter_context(contextlib.closing(make_env(self.task, masked=masked)))

    def _torso(self, cell: str | None) -> keras.Layer:
        import keras

        initializer = (
            "glorot_uniform" if self.algo == "sac" else keras.initializers.Orthogonal(2**0.5)
        )
        sizes, activation = self.options["hidden_sizes"], self.options["activation"]
        layers = tfpolicies.networks.MLP(
            sizes, activation, kernel_initializer=initializer, rms_norm=self.options["rms_norm"]
        )
        if cell is None:
            return layers
        return tfpolicies.networks.Recurrent(sizes[0] if sizes else _CELL_SIZE, cell, after=layers)

    def _critic(self, policy: tfpolicies.Policy) -> keras.Layer:
        from tfpolicies.learners import compatibility, soft_values

        torso = self._torso((self.options["memory"] or "gru") if policy.has_memory else None)
        if self.algo == "sac":
            return soft_values.for_policy(policy, None).default_critic(torso)
        return tfpolicies.values.StateValue(
            policy.observation_spec, torso, **compatibility.critic_options(policy)
        )

    def _heads(self, action_space: Space) -> Nest:
        """The chosen head for the leaves that it suits. If it suits none, the policy refuses it."""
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


def _amounts_after_choices(action_space: Space) -> dict[Path, list[Path]] | None:
    """Lets continuous leaves see the discrete ones, or no other choice would look worth trying."""
    from tfpolicies._core.layout import Layout

    layout = Layout(action_space, "action")
    leaves = [(path, spec) for path, spec in zip(layout.paths, layout.specs) if spec.size]
    choices = [path for path, spec in leaves if not spec.is_continuous]
    return {path: choices for path, spec in leaves if spec.is_continuous and choices} or None
