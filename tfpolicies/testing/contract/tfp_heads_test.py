"""Heads that return TFP's distributions, and the mixture head, in whole policies."""

import contextlib

import gymnasium
import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import bijectors, heads, learners, networks, testing
from tfpolicies.testing.contract import live
from tools import suite

tfb, tfd = tfp.bijectors, tfp.distributions
_BOX = spaces.Box(-2, 2, (2,))


def _tril(x):
    tril = tf.reshape(x[:, 2:6], [-1, 2, 2])
    tril = tf.where(np.eye(2, dtype=bool), tf.sigmoid(tril) + 0.1, tril)
    normal = tfd.MultivariateNormalTriL(x[:, :2], tril)
    return tfd.TransformedDistribution(normal, tfb.Sigmoid(-2.0, 2.0))


def _mixture(x):
    normals = tfd.Normal(tf.reshape(x[:, 2:6], [-1, 2, 2]), 0.5)
    mixture = tfd.MixtureSameFamily(tfd.Categorical(x[:, :2]), tfd.Independent(normals, 1))
    return tfd.TransformedDistribution(
        mixture, tfb.Chain([bijectors.Bounds(-2, 2), tfb.Shift(x[:, 6:])])
    )


_MAKERS = {
    "tanh": lambda x: tfd.TransformedDistribution(
        tfd.Normal(x[:, :2], 0.1 + tf.sigmoid(x[:, 2:4])),
        tfb.Chain([tfb.Shift(0.5), tfb.Scale((2 - tf.constant([-1.0])) / 2), tfb.Tanh()]),
    ),
    "tril": _tril,
    "mixture": _mixture,
    "choice": lambda x: tfd.Categorical(x[:, :3]),
    "flags": lambda x: tfd.Bernoulli(x[:, :2]),
    "normal": lambda x: tfd.Normal(x[:, :2], 1.0),
    "laplace": lambda x: tfd.Laplace(x[:, :2], 1.0),
    "moving": lambda x: tfd.TransformedDistribution(
        tfd.Normal(x[:, :2], 1.0), tfb.Chain([tfb.Shift(tf.tanh(x[0, 0])), tfb.Tanh()])
    ),
}


@keras.saving.register_keras_serializable(package="tfp_heads_test")
class TfpHead(heads.Head):
    def __init__(self, kind, **kwargs):
        super().__init__(**kwargs)
        self.kind = kind

    def set_up(self, spec, feature_size):
        self.dense = keras.layers.Dense(8, kernel_initializer=keras.initializers.RandomNormal())

    def distribution(self, features, temperature, mask):
        return _MAKERS[self.kind](self.dense(features))


class _Custom(tfpolicies.Policy):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(8)
        self.set_specs(_BOX, spaces.Dict(tril=_BOX, choice=spaces.Discrete(3)))

    def forward(self, rows):
        x = self.dense(rows.observation)
        return {name: _MAKERS[name](x) for name in ("tril", "choice")}, ()


class _Aim(gymnasium.Env):
    """One step, which pays for being near (1, 1) in every part of the action."""

    observation_space = _BOX
    action_space = spaces.Dict(ours=_BOX, tril=_BOX)

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), {}

    def step(self, action):
        reward = -sum(np.abs(each - 1).sum() for each in action.values())
        return np.ones(2, np.float32), float(reward), True, False, {}


class TfpHeadsTest(parameterized.TestCase):
    def test_the_contract(self):
        keras.utils.set_random_seed(0)
        actions = dict.fromkeys(("tanh", "tril", "mixture"), _BOX)
        actions.update(choice=spaces.Discrete(3, start=-1), flags=spaces.MultiBinary(2))
        chosen = {**{kind: TfpHead(kind) for kind in actions}, "ours": heads.Mixture(3)}
        actions["ours"] = spaces.Box(np.float32([-1, 0]), np.float32([3, np.inf]))
        observations = spaces.Dict(x=_BOX, action_mask=spaces.Dict(choice=spaces.MultiBinary(3)))
        policy = tfpolicies.ActorPolicy(
            observations, spaces.Dict(actions), networks.MLP((8,)), chosen
        )
        with contextlib.nullcontext() if suite.IS_LONG else live.eagerly():
            testing.check_policy(policy, skip=suite.RUNTIMES)

    def test_tfp_s_linear_algebra_converts(self):
        testing.check_head(TfpHead("tril"), _BOX, only=["litert"])

    def test_forward_may_return_them(self):
        policy, observations = _Custom(), np.float32([[0.5, -1], [1, 0]])
        step = policy.act(observations, seed=0)
        theirs, _ = policy.forward(tfpolicies.Rows(observations))
        scores = {name: theirs[name].log_prob(step.action[name].numpy()) for name in theirs}
        np.testing.assert_allclose(step.log_prob, sum(scores.values()), atol=1e-3)

    @parameterized.parameters(
        ("laplace", TypeError, "action: TfpHead: .*Laplace is not among"),
        ("normal", ValueError, "action: TfpHead: .*leaves the action's bounds"),
        ("moving", ValueError, "constants.*bounds_key"),
    )
    def test_refused_when_the_policy_is_made(self, kind, error, message):
        with self.assertRaisesRegex(error, message):
            tfpolicies.ActorPolicy(_BOX, _BOX, networks.MLP((4,)), TfpHead(kind))

    @parameterized.parameters(suite.cases([learners.PPO], [learners.TRPO]))
    def test_they_train(self, learner):
        keras.utils.set_random_seed(0)
        chosen = {"ours": heads.Mixture(2), "tril": TfpHead("tril")}
        policy = tfpolicies.ActorPolicy(_BOX, _Aim.action_space, networks.MLP((8,)), chosen)

        def errors():
            actions = policy.actions(np.ones((1000, 2), np.float32), seed=0)
            return np.array([np.abs(each - 1).mean() for each in actions.values()])

        before = errors()
        options = {"learning_rate": 0.01} if learner is learners.PPO else {"max_kl": 0.05}
        learner(policy, _Aim(), rollout_steps=128, xla=False, **options).learn(1280)
        np.testing.assert_array_less(errors(), 0.7 * before)


if __name__ == "__main__":
    absltest.main()
