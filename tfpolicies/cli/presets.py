"""How `train` sets up each algorithm, and what is tuned for particular tasks."""

from typing import Any, NamedTuple

Preset = dict[str, Any]

# Everything else in a preset, or in `--set`, goes to the learner.
NETWORK_OPTIONS = (
    *("hidden_sizes", "activation", "rms_norm", "init_scale", "memory"),
    *("normalize", "magnify_sparse", "encodings"),
)
RUN_OPTIONS = (
    *("steps", "num_envs", "processes", "decay"),
    *("eval_every", "eval_episodes", "stop_at"),
)
# What a run.json means by leaving these out, as release 0.1's does.
LATER_OPTIONS: Preset = {
    "encodings": None,
    "memory": None,
    "rms_norm": False,
    "magnify_sparse": True,
    "processes": False,
    "eval_every": None,
    "eval_episodes": 20,
    "stop_at": None,
}

_ON_POLICY: Preset = {"hidden_sizes": [64, 64], "activation": "tanh"}
_SHARED: Preset = {
    **LATER_OPTIONS,
    "steps": 100_000,
    "num_envs": 1,
    "decay": False,
    "normalize": False,
    "encodings": "auto",
}
_ALGORITHMS: dict[str, Preset] = {
    "sac": {"hidden_sizes": [256, 256], "activation": "relu", "init_scale": 1.0},
    "ppo": {**_ON_POLICY, "init_scale": 0.6},
    "trpo": {**_ON_POLICY, "init_scale": 0.6},
}
ALGORITHMS = tuple(_ALGORITHMS)
HEADS = ("gaussian", "beta", "flow", "spline", "categorical", "bernoulli")
CELLS = ("gru", "lstm")

# For a task that has no preset of its own. `rollout_steps` is shared among the environments.
_UNTUNED_PPO: Preset = {
    "gamma": 0.997,
    "rollout_steps": 2048,
    "batch_size": 256,
    "learning_rate": 1e-3,
    "normalize": True,
    "normalize_rewards": True,
}
# Likewise, if its actions are continuous. docs/sac.md gives the reasons.
_UNTUNED_SAC: Preset = {
    "hidden_sizes": [128, 128],
    "rms_norm": True,
    "init_scale": 0.5,
    "normalize": True,
    "magnify_sparse": False,
    "normalize_rewards": True,
    "learning_rate": 1e-3,
    "decay": True,
    "weight_decay": 0.01,
    "batch_size": 128,
    "rollout_steps": 32,
    "updates": 32,
    "actor_delay": 2,
    "n_step": 3,
    "recency": 1.0,
    "tau": 0.01,
    "temperature": 0.01,
    "dynamics_cost": 0.1,
}
# Exploration in many dimensions costs much reward, and a sum of several rewards would count it.
_FOR_MANY_DIMENSIONS: Preset = {
    "n_step": 1,
    "init_scale": 0.3,
    "target_pessimism": 0.8,
    "actor_pessimism": 0.0,
}
# Discrete choices must stay open, and a sum of several rewards would count those that explore.
_FOR_CHOICES: Preset = {"temperature": 0.1, "log_barrier": 0.1, "n_step": 1}
# Steps towards another goal say little about this one, and sparse rewards have no scale to measure.
_FOR_GOALS: Preset = {
    "hindsight": "future",
    "gamma": 0.98,
    "n_step": 1,
    "recency": 0.0,
    "normalize_rewards": False,
    "dynamics_cost": 0.0,
    "temperature": 0.1,
    "tau": 0.02,
}
_MOST_FEW_DIMENSIONS = 6
_LATEST_FIRST_UPDATE = 2000
_FOR_DISCRETE_ACTIONS: Preset = {"entropy_cost": 0.01}
# Convolutions cost milliseconds a row on a CPU, so each row is used fewer times.
_FOR_PIXELS: Preset = {
    "gamma": 0.99,
    "hidden_sizes": [],
    "rollout_steps": 1024,
    "epochs": 3,
    "learning_rate": 3e-4,
}
_SHORTEST_ROLLOUT = 16
# The last rollout trains at a rate of zero, which a short run cannot afford.
_FEWEST_DECAYING_ROLLOUTS = 20
# The steps for which SAC's fresh critics learn a given policy's values before it follows them.
_CRITIC_WARMUP = 3000

# fmt: off
_TASKS: dict[tuple[str, str], Preset] = {
    ("sac", "Pendulum"): dict(
        steps=5000, hidden_sizes=[64, 64], rms_norm=True, normalize_rewards=True, batch_size=128,
        learning_rate=4e-3, decay=True, tau=0.05, temperature=0.05, target_entropy=-0.5,
        rollout_steps=20, updates=20,
    ),
    ("sac", "CartPole"): dict(
        steps=50_000, hidden_sizes=[64, 64], learning_rate=2e-3, decay=True, n_step=10, tau=0.02,
        batch_size=128, rollout_steps=32, updates=16, learning_starts=1000, temperature=0.3,
        learn_temperature=False,
    ),
    ("ppo", "CartPole"): dict(
        num_envs=8, rollout_steps=32, batch_size=256, epochs=20, gamma=0.98, gae_lambda=0.8,
        learning_rate=1e-3, decay=True,
    ),
    ("ppo", "Acrobot"): dict(
        steps=500_000, num_envs=16, rollout_steps=256, epochs=4, gae_lambda=0.94, normalize=True,
        normalize_rewards=True, decay=True, learning_rate=1e-3,
    ),
    ("ppo", "Pendulum"): dict(
        steps=200_000, num_envs=4, rollout_steps=512, batch_size=128, gamma=0.95, gae_lambda=0.9,
        learning_rate=1e-3, decay=True, entropy_cost=0.02, activation="relu", init_scale=1.0,
        normalize=True, normalize_rewards=True,
    ),
    ("ppo", "Taxi"): dict(
        steps=500_000, num_envs=8, rollout_steps=256, batch_size=256, gamma=0.95, gae_lambda=0.8,
        learning_rate=2e-3, entropy_cost=0.03, normalize_rewards=True, decay=True,
    ),
    ("ppo", "HalfCheetah"): dict(
        steps=1_000_000, num_envs=4, rollout_steps=512, batch_size=256, gamma=0.98, gae_lambda=0.92,
        hidden_sizes=[128, 128], activation="relu", init_scale=0.4, normalize=True,
        normalize_rewards=True, decay=True,
    ),
    ("trpo", "CartPole"): dict(
        num_envs=2, rollout_steps=512, batch_size=512, epochs=20, gae_lambda=0.98, damping=1e-3,
    ),
    ("trpo", "Pendulum"): dict(
        steps=200_000, num_envs=2, rollout_steps=1024, gamma=0.9, epochs=15, normalize=True,
        normalize_rewards=True,
    ),
}
# fmt: on


class Traits(NamedTuple):
    """What the defaults depend on, besides the environment's id.

    Attributes:
        continuous: Whether all actions are.
        mixed: Whether some are, and some are not.
        goals: Whether hindsight works on the environment.
        pictures: Whether the observation has one.
        pixels: Whether it does, and there is no GPU for it.
        suits_sac: Whether SAC can train the policy with the user's settings, and it has no memory.
        warm: Whether the policy is already trained.
        num_envs: The environments on each worker, if the user has chosen.
        steps: The length of the run, likewise.
        dimensions: How many continuous numbers an action has.
        own_rounds: Whether the user has set `rollout_steps` or `updates`.
    """

    continuous: bool = False
    mixed: bool = False
    goals: bool = False
    pictures: bool = False
    pixels: bool = False
    suits_sac: bool = True
    warm: bool = False
    num_envs: int = 1
    steps: int = _SHARED["steps"]
    dimensions: int = 1
    own_rounds: bool = False


def default_algorithm(traits: Traits) -> str:
    """SAC where it does better, and at a fair speed: it makes an update for every step."""
    does_better = traits.continuous or traits.goals
    return "sac" if does_better and traits.suits_sac and not traits.pixels else "ppo"


def preset(algorithm: str, env_id: str, traits: Traits | None = None) -> Preset:
    """The options for an environment such as `CartPole-v1`, whatever its version."""
    traits = traits or Traits()
    # A wrapper may have turned a known task into another.
    task = None if traits.pixels else _TASKS.get((algorithm, env_id.rpartition("-v")[0] or env_id))
    options = {**_SHARED, **_ALGORITHMS[algorithm], **(task or {})}
    if algorithm == "ppo" and task is None:
        options |= _UNTUNED_PPO
        options |= {} if traits.continuous else _FOR_DISCRETE_ACTIONS
        options |= _FOR_PIXELS if traits.pixels else {}
        options["decay"] = traits.steps >= _FEWEST_DECAYING_ROLLOUTS * options["rollout_steps"]
        shared = options["rollout_steps"] // traits.num_envs
        options["rollout_steps"] = max(shared, _SHORTEST_ROLLOUT)
    if algorithm == "sac":
        _fit_sac(options, traits, is_untuned=task is None)
    return options


def can_afford_decay(options: Preset) -> bool:
    """Whether a PPO run with these options has enough rollouts."""
    rollout = options["rollout_steps"] * options["num_envs"]
    return bool(options["steps"] >= _FEWEST_DECAYING_ROLLOUTS * rollout)


def _fit_sac(options: Preset, traits: Traits, is_untuned: bool) -> None:
    has_continuous = traits.continuous or traits.mixed
    if is_untuned and (has_continuous or traits.goals) and not traits.pixels:
        options |= _UNTUNED_SAC
        options["target_entropy"] = -traits.dimensions / 2 if has_continuous else None
        options |= {} if traits.continuous else _FOR_CHOICES
        if traits.dimensions > _MOST_FEW_DIMENSIONS:
            options |= {**_FOR_MANY_DIMENSIONS, "target_entropy": -float(traits.dimensions)}
        # Fresh critics for a given policy need all of the warm-up.
        first_update = 0 if traits.warm else min(traits.steps // 10, _LATEST_FIRST_UPDATE)
        options["learning_starts"] = first_update
    if traits.goals:
        options |= _FOR_GOALS
    if (has_continuous or traits.goals) and "updates" in options:
        _fit_rounds(options, traits)
    if traits.warm:
        options["critic_warmup"] = _CRITIC_WARMUP
    if traits.pictures:
        options["incremental_checkpoints"] = True


def _fit_rounds(options: Preset, traits: Traits) -> None:
    """Shares SAC's rollout among the environments, with an update for each of their steps."""
    rollout_steps = max(options.pop("rollout_steps") // traits.num_envs, 1)
    del options["updates"]
    # Half of this pair beside half of the user's would make a ratio that nobody chose.
    if traits.own_rounds:
        options["decay"] = False
        return
    steps = rollout_steps * traits.num_envs
    # An even number holds whole cycles of the actor's delay.
    options |= {"rollout_steps": rollout_steps, "updates": steps + steps % 2}
    options["decay"] &= traits.steps >= _FEWEST_DECAYING_ROLLOUTS * steps
