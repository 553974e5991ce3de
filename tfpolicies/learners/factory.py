"""Builds a policy and its learner for an environment, as `tfpolicies train` does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import keras
import tree

from tfpolicies import heads, networks, values
from tfpolicies._core.layout import MASK_KEY, Layout
from tfpolicies._system import checks
from tfpolicies.environments import adapters, mask_wrapper, statistics
from tfpolicies.environments.adapters import Environments
from tfpolicies.learners import critic_inputs, defaults, presets, requirements, scaling
from tfpolicies.learners.collector import env_id, whole_observation
from tfpolicies.learners.learner import Learner, seeded_weights
from tfpolicies.learners.on_policy.ppo import PPO
from tfpolicies.learners.on_policy.trpo import TRPO
from tfpolicies.learners.sac import critics, goals, soft_values
from tfpolicies.learners.sac.learner import SAC
from tfpolicies.learners.settings import declared
from tfpolicies.policies.actor import ActorPolicy
from tfpolicies.policies.policy import Policy
from tfpolicies.specs import Nest, Path

Options = dict[str, Any]

LEARNERS: dict[str, Any] = {"sac": SAC, "ppo": PPO, "trpo": TRPO}
_SHARED: Options = {"head": None, "memory": None, "normalize": True, "encodings": "auto"}
_ON_POLICY_NETWORKS: Options = {
    "hidden_sizes": [64, 64],
    "activation": "tanh",
    "rms_norm": False,
    "init_scale": 0.6,
    "magnify_sparse": True,
}
_SAC_NETWORKS: Options = {
    "hidden_sizes": [128, 128],
    "activation": "relu",
    "rms_norm": True,
    "init_scale": 0.5,
    "magnify_sparse": False,
}
_TORSO_OPTIONS = ("hidden_sizes", "activation", "rms_norm")
_NETWORK_OPTIONS = (*_SHARED, *_SAC_NETWORKS, "shares_torso")
# A policy that is given has these already. Its critics still take the options of the torso.
_ONLY_FOR_NEW_POLICIES = (*_SHARED, "init_scale", "magnify_sparse")
# A preset's steps are too bold for a trained policy, and an optimizer has its own rate.
_LEFT_TO_THE_LEARNER = {"learning_rate", "learning_starts", "entropy_cost", "target_kl"}
# A cell is as wide as the first hidden layer, or this if there is none.
_CELL_SIZE = 128


def for_env(
    env: Environments,
    steps: int | None = None,
    algo: str | None = None,
    seed: int = 0,
    *,
    policy: Policy | None = None,
    **settings: Any,
) -> Learner:
    """A learner with a new policy that suit the task: what `tfpolicies train` builds.

    Args:
        env: An environment, a Gymnasium vector environment, or a list of either. Single ones that
            offer an action mask are put in an `ActionMaskWrapper`; a vector must observe its own.
        steps: How long you mean to train. The learning rate falls over these steps. Default: a
            well-known task's own number, or else 100,000.
        algo: `"sac"`, `"ppo"` or `"trpo"`. Default: SAC for continuous actions or goals, without
            memory, and without pictures on a CPU; else PPO.
        seed: Seeds the first weights, the environments, the noise and the batches.
        policy: A policy to train on, in place of a new one. It may declare only part of the
            observation.
        **settings: Any of the learner's arguments and settings; `decay=False` for a constant rate;
            and for the networks `head`, `memory`, `hidden_sizes`, `activation`, `rms_norm`,
            `init_scale`, `normalize`, `magnify_sparse`, `encodings` and `shares_torso`, as in the
            command.
    """
    if policy is None or takes_mask(policy.observation_spec):
        env = _with_masks(env)
    algo, options = choose(env, algo, policy, settings)
    return build(env, algo, seed, policy, options | ({} if steps is None else {"steps": steps}))


def choose(
    env: Environments, algo: str | None, policy: Policy | None, given: Mapping[str, Any]
) -> tuple[str, Options]:
    """The algorithm, and the options for `build`: the networks', a preset's and the `given`."""
    if policy is not None and (fixed := given.keys() & _ONLY_FOR_NEW_POLICIES):
        raise ValueError(f"{min(fixed)}: it cannot be set, since the policy keeps its network.")
    observed, actions, num_envs = _spaces(env)
    statistics.Statistics(env).require_raw_observations()
    has_pictures = defaults.has_pictures(observed)
    algo = _default_algorithm(env, policy, given) if algo is None else str(algo).lower()
    if algo not in LEARNERS:
        raise ValueError(f"algo: expected one of {', '.join(LEARNERS)}, got {algo!r}.")
    options = {"steps": presets.STEPS, **_SHARED}
    options["decay"] = not given.keys() & {"decay_steps", "optimizer"}
    if algo == "sac":
        options |= _SAC_NETWORKS
        options |= {"init_scale": 0.3} if defaults.has_many_dimensions(actions) else {}
        options |= {"incremental_checkpoints": True} if has_pictures else {}
        if policy is not None and (named := given.keys() & _TORSO_OPTIONS):
            if given.get("embedding_width"):
                raise ValueError(f"{min(named)}: it is for plain critics; drop embedding_width.")
            options["embedding_width"] = 0  # Only plain critics have a torso.
    else:
        options |= _ON_POLICY_NETWORKS | ({"hidden_sizes": []} if has_pictures else {})
        options["shares_torso"] = has_pictures and algo == "ppo" and policy is None
        options["shares_torso"] &= "critic" not in given
    # The presets are for new policies, and a wrapper may have turned a known task into pictures.
    preset = {} if has_pictures else presets.find(algo, env_id(env) or "")
    if policy is not None or "optimizer" in given:
        preset = {name: preset[name] for name in preset.keys() - _LEFT_TO_THE_LEARNER}
    if "rollout_steps" in preset:
        preset["rollout_steps"] = defaults.shared(preset["rollout_steps"], num_envs)
    return algo, {**options, **preset, **given}


def build(
    env: Environments, algo: str, seed: int, policy: Policy | None, options: Mapping[str, Any]
) -> Learner:
    """The learner that the options describe. What they leave out is the learner's default."""
    own = (*_NETWORK_OPTIONS, "steps", "decay")
    settings = {name: value for name, value in options.items() if name not in own}
    if options["decay"]:
        if settings.get("decay_steps") is not None:
            raise ValueError("decay: it sets decay_steps to steps, so give only one of the two.")
        settings["decay_steps"] = checks.integer(options["steps"], "steps")
    observed, actions, _ = _spaces(env)
    with seeded_weights(checks.integer(seed, "seed", least=0, most=2**128)):
        if policy is None:
            policy = new_policy(observed, actions, algo, options)
        if "critic" in settings and options.get("shares_torso"):
            raise ValueError("shares_torso: it chooses the critic, so give only one of the two.")
        if "critic" not in settings:
            settings["critic"] = _critic(policy, env, algo, options)
    return LEARNERS[algo](policy, env, seed, **settings)


def new_policy(observed: Nest, actions: Nest, algo: str, options: Mapping[str, Any]) -> Policy:
    """The policy before training."""
    layout = Layout(actions, "action")
    return ActorPolicy(
        observed,
        actions,
        _torso(algo, options, options["memory"]),
        _heads(layout, algo, options),
        normalize=options["normalize"],
        magnify_sparse=options["magnify_sparse"],
        encodings=options["encodings"],
        depends_on=_amounts_after_choices(layout) if algo == "sac" else None,
    )


def takes_mask(observation_spec: Nest) -> bool:
    """Whether a policy that observes this wants the environment's mask moved into it."""
    return isinstance(observation_spec, dict) and MASK_KEY in observation_spec


def _with_masks(env: Any) -> Any:
    if isinstance(env, (list, tuple)):
        return list(map(_with_masks, env))
    is_gymnasium = isinstance(env, (gymnasium.Env, gymnasium.vector.VectorEnv))
    return mask_wrapper.with_mask(env) if is_gymnasium else env


def _spaces(env: Any) -> tuple[Nest, Nest, int]:
    """The specs of one observation and one action, and the number of environments."""
    adapter = adapters.adapt(env)
    return adapter.observations.nest, adapter.actions.nest, math.prod(adapter.batch_shape)


def _default_algorithm(env: Environments, policy: Policy | None, given: Mapping[str, Any]) -> str:
    """SAC where it does better, and at a fair speed: it makes an update for every step."""
    observed, actions, _ = _spaces(env)
    if "hindsight" in given:
        return "sac"
    if given.get("memory") or not (policy is None or _suits_sac(policy)):
        return "ppo"
    if defaults.has_pictures(observed) and not defaults.gpus():
        return "ppo"
    if all(spec.is_continuous for spec in tree.flatten(actions)):
        return "sac"
    # Discrete goals also suit PPO, which the settings may mean.
    only_ppo_s = declared(PPO.settings_type).keys() - declared(SAC.settings_type)
    return "sac" if only_ppo_s.isdisjoint(given) and goals.suits(env) else "ppo"


def _suits_sac(policy: Policy) -> bool:
    try:
        requirements.require_soft_actor(policy)
    except ValueError:
        return False
    return not policy.has_memory


def _torso(algo: str, options: Mapping[str, Any], cell: str | None) -> keras.Layer:
    sizes = options["hidden_sizes"]
    initializer = "glorot_uniform" if algo == "sac" else keras.initializers.Orthogonal(2**0.5)
    layers = networks.MLP(
        sizes, options["activation"], kernel_initializer=initializer, rms_norm=options["rms_norm"]
    )
    if cell is None:
        return layers
    return networks.Recurrent(sizes[0] if sizes else _CELL_SIZE, cell, after=layers)


def _critic(
    policy: Policy, env: Environments, algo: str, options: Mapping[str, Any]
) -> keras.Layer:
    if options.get("shares_torso"):
        if algo != "ppo":
            raise ValueError(f"shares_torso: only PPO's critic can, got the algorithm {algo}.")
        return values.SharedValue(policy)
    torso = _torso(algo, options, (options["memory"] or "gru") if policy.has_memory else None)
    observed = whole_observation(policy, _spaces(env)[0])
    reading = critic_inputs.critic_options(policy, observed)
    if not (options["normalize"] or scaling.normalizes(policy)):
        reading["normalize"] = False
    if algo == "sac":
        given = {"hindsight": "hindsight" not in options and goals.suits(env), **options}
        width = defaults.embedding_width(policy, observed, given)
        given["embedding_width"] = checks.integer(width, "embedding_width", least=0)
        return critics.new(soft_values.for_policy(policy, None), observed, torso, given, reading)
    return values.StateValue(observed, torso, **reading)


def _heads(actions: Layout, algo: str, options: Mapping[str, Any]) -> Nest:
    """The chosen head for the leaves that it suits. If it suits none, the policy refuses it."""
    name = options["head"]
    scales = {
        "scale": "predicted" if algo == "sac" else "global",
        "init_scale": options["init_scale"],
    }
    makers = {
        "gaussian": lambda: heads.Gaussian(**scales),
        "flow": lambda: heads.Flow(**scales),
        "spline": lambda: heads.Flow(coupling="spline", **scales),
        "beta": heads.Beta,
        "categorical": heads.Categorical,
        "bernoulli": heads.Bernoulli,
    }
    if name is not None and name not in makers:
        raise ValueError(f"head: expected one of {', '.join(makers)}, got {name!r}.")
    make, continuous = makers[name or "gaussian"], name not in ("categorical", "bernoulli")
    if name and not any(spec.is_continuous == continuous for spec in actions.specs):
        return make()
    return actions.map(lambda spec: make() if spec.is_continuous == continuous else None)


def _amounts_after_choices(actions: Layout) -> dict[Path, list[Path]] | None:
    """Lets continuous leaves see the discrete ones, or no other choice would look worth trying."""
    leaves = [(path, spec) for path, spec in zip(actions.paths, actions.specs) if spec.size]
    choices = [path for path, spec in leaves if not spec.is_continuous]
    return {path: choices for path, spec in leaves if spec.is_continuous and choices} or None
