"""Random mixes of spaces, heads, dependencies, memory and wrappers keep the contract.

`TEST_LONG=1 COMBINATIONS=100-199` tries those seeds in place of the usual few.
"""

import os

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks, specs, testing
from tfpolicies._core import examples
from tfpolicies.runtimes.step import describe
from tools import suite

# Each takes half a minute. Between them, these have every wrapper, masks, bounds, parents
# and a ranking.
_SEEDS = [2, 8, 30]
if "COMBINATIONS" in os.environ:
    _first, _last = map(int, os.environ["COMBINATIONS"].split("-"))
    _SEEDS = range(_first, _last + 1)
# One action in every runtime, a legal one, and a ratio of 1.
_CHECKS = "space rescoring state saving eager xla compiled litert onnx export".split()
_SLOTS = 3
_WRAPPERS = {"explore": 0.4, "chunks": 0.25, "latent": 0.4, "history": 0.4, "smooth": 0.4}
_CONTINUOUS_HEADS = {
    "gaussian": heads.Gaussian,
    "clipped": lambda: heads.Gaussian(squash=False),
    "flow": lambda: heads.Flow(couplings=2, hidden_sizes=(4,)),
    "spline": lambda: heads.Flow(couplings=1, hidden_sizes=(4,), coupling="spline"),
    "beta": heads.Beta,
    "mixture": lambda: heads.Mixture(2),
    "point": heads.Deterministic,
}


def _repeated(named_spaces, steps):
    return {
        name: specs.Spec((steps, *spec.shape), spec.dtype, spec.low, spec.high, spec.kind)
        for name, spec in specs.from_space(named_spaces).items()
    }


class _ShowsMore(gymnasium.Env):
    """Random observations for a policy, and a secret that it does not declare."""

    def __init__(self, policy):
        self.observation_space = {**policy.observation_spec, "secret": spaces.Discrete(2)}
        self.action_space, self.interface = policy.action_spec, describe(policy)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        made_up = examples.example(self.interface.observation, (), self.np_random)
        observation = {**self.interface.with_valid_bounds(made_up), "secret": 1}
        return observation, self.np_random.normal(), self.np_random.random() < 0.2, False, {}


class _Recipe:
    """Draws one policy. Each choice is made among those that the earlier ones allow."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.observed = {"x": self.box(finite=False)}
        self.actions, self.kinds, self.parents, self.masks, self.limits = {}, {}, {}, {}, {}
        if self.chance(0.5):
            self.observed["other"] = self.pick(
                spaces.Discrete(3, start=-1), spaces.Box(0, 255, (3, 3, 1), np.uint8)
            )
        self.wrappers = [name for name, share in _WRAPPERS.items() if self.chance(share)]
        self.may_restrict = "chunks" not in self.wrappers
        # Against the order of the keys, in which the leaves are laid out.
        for name in self.random.permutation(["a", "b", "c"])[: self.pick(1, 2, 2, 3)].tolist():
            self.parents[name] = [each for each in self.actions if self.chance(0.6)]
            (self.add_continuous if self.chance(0.55) else self.add_discrete)(name)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def box(self, finite):
        shape, dtype = self.pick((), (1,), (3,), (2, 2)), self.pick(np.float32, np.float64)
        low = self.random.uniform(-4, 2, shape)
        high = low + self.random.uniform(0.1, 5, shape)
        if not finite:
            low, high = self.pick((low, high), (low, high + np.inf), (low - np.inf, high + np.inf))
        return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)

    def table_shape(self, name):
        """An axis for each parent that is one choice; or none, for one entry for them all."""
        parents = [self.actions[each] for each in self.parents[name]]
        sizes = [int(each.n) for each in parents if isinstance(each, spaces.Discrete)]
        return sizes if self.chance(0.6) else []

    def add_continuous(self, name):
        kind = self.kinds[name] = self.pick(*_CONTINUOUS_HEADS)
        explores = "explore" in self.wrappers
        box = self.actions[name] = self.box(finite=kind == "beta" or explores)
        can_stretch = kind != "clipped" and not (kind == "point" and explores)
        if can_stretch and self.may_restrict and self.chance(0.35):
            self.limits[name] = spaces.Box(-5, 8, (*self.table_shape(name), 2, *box.shape))

    def add_discrete(self, name):
        others = ("pointer", "ranking") if self.may_restrict else ()
        kind = self.kinds[name] = self.pick("choice", "choice", "choices", "flags", *others)
        self.actions[name] = {
            "choice": spaces.Discrete(4, start=self.pick(0, -2)),
            "choices": spaces.MultiDiscrete([2, 3]),
            "flags": spaces.MultiBinary(2),
            "pointer": spaces.Discrete(_SLOTS),
            "ranking": spaces.MultiDiscrete([4, 4]),
        }[kind]
        if kind == "pointer":
            features = spaces.Box(-1, 1, (_SLOTS, 2))
            self.observed["units"] = {"features": features, "valid": spaces.MultiBinary(_SLOTS)}
        elif kind != "flags" and self.may_restrict and self.chance(0.6):
            size = 5 if kind == "choices" else 4
            self.masks[name] = spaces.MultiBinary([*self.table_shape(name), size])

    def torso(self):
        own = keras.Sequential([keras.layers.Dense(4, "gelu"), keras.layers.LayerNormalization()])
        cell = self.pick(None, None, "gru", "lstm")
        return self.pick(own, networks.MLP((4,))) if cell is None else networks.Recurrent(3, cell)

    def policy(self):
        observed = dict(self.observed)
        observed |= {"action_mask": self.masks} if self.masks else {}
        observed |= {"limits": self.limits} if self.limits else {}
        steps, windowed = self.pick(1, 2, 3), [key for key in ("x", "other") if key in observed]
        if "history" in self.wrappers:
            observed |= _repeated({key: observed[key] for key in windowed}, steps)
        is_latent = "latent" in self.wrappers
        latent = self.pick(spaces.Discrete(3), spaces.Box(-np.inf, np.inf, (2,)))
        root = "observation/" if is_latent else ""
        makers = {**_CONTINUOUS_HEADS, "pointer": lambda: heads.Pointer(hidden_size=4)}
        makers["ranking"] = lambda: heads.Ranking(hidden_size=4)
        policy = tfpolicies.ActorPolicy(
            {"observation": observed, "latent": latent} if is_latent else observed,
            _repeated(self.actions, 3) if "chunks" in self.wrappers else self.actions,
            self.torso(),
            {name: makers[kind]() for name, kind in self.kinds.items() if kind in makers},
            preprocessors={f"{root}units": networks.SetEncoder(4)} if "units" in observed else None,
            normalize=self.chance(0.5),
            depends_on=self.parents,
            bounds_key=f"{root}limits" if self.limits else None,
        )
        if "explore" in self.wrappers:
            noise_scale = 0.3 * ("point" in self.kinds.values())
            policy = tfpolicies.ExploringPolicy(policy, 0.3, 1.5, noise_scale=noise_scale)
        if "chunks" in self.wrappers:
            policy = tfpolicies.ChunkedPolicy(policy, play=self.pick(1, 2, 3))
        if is_latent:
            encoder = tfpolicies.ActorPolicy(
                observed, latent, self.torso(), mask_key=None, observation_keys=["x"]
            )
            policy = tfpolicies.LatentPolicy(encoder, policy, hold=self.pick(1, 3))
        if "history" in self.wrappers:
            policy = tfpolicies.HistoryPolicy(policy, steps, keys=windowed)
        if "smooth" in self.wrappers and policy.base_noise.any():
            policy = tfpolicies.SmoothedPolicy(policy)
        for weight in policy.trainable_weights:
            weight.assign_add(self.random.normal(0, 0.1, weight.shape))
        return policy


@suite.long
class CombinationsTest(parameterized.TestCase):
    @parameterized.parameters(list(_SEEDS))
    def test_a_random_policy_keeps_the_contract(self, seed):
        keras.utils.set_random_seed(seed)
        recipe = _Recipe(seed)
        name = f"{recipe.kinds} with the parents {recipe.parents} in {recipe.wrappers}"
        policy = recipe.policy()
        testing.check_policy({name: policy}, only=_CHECKS)
        if "point" not in recipe.kinds.values():  # PPO needs a density.
            small = {"rollout_steps": 16, "epochs": 1, "xla": False}
            ppo = learners.PPO(policy, _ShowsMore(policy), learning_rate=1e-9, **small)
            self.assertLess(ppo.iterate()["kl"], 1e-6, name)


if __name__ == "__main__":
    absltest.main()
