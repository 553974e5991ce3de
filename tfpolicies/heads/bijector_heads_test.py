"""Heads of users' own that hold TFP's bijectors: the contract, training, and what is refused."""

import functools

import gymnasium
import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies import ActorPolicy, distributions, heads, learners, networks, testing
from tfpolicies._system import migrations
from tfpolicies.runtimes.compiled import CompiledPolicy
from tfpolicies.specs import Spec
from tools import suite

tfb = tfp.bijectors
_OBSERVATION = Spec((3,), low=-1, high=1)
_ACTION = Spec((2,), low=[-2, 0], high=[2, np.inf])


class _Base(heads.Head):
    def set_up(self, spec, feature_size):
        self.size = spec.size
        self.dense = keras.layers.Dense(spec.size * (spec.size + 3), kernel_initializer="zeros")

    def distribution(self, features, temperature, mask):
        outputs = 0.25 * self.dense(features)
        loc, rest = outputs[:, : self.size], tf.tanh(outputs[:, self.size :])
        scale = 0.5 if temperature is None else 0.5 * temperature
        return distributions.Transformed(loc, scale, **self.extra(features, rest), spec=self.spec)


@keras.saving.register_keras_serializable("test")
class Predicted(_Base):
    """SinhArcsinh and ScaleMatvecTriL, with a row of parameters for each observation."""

    def extra(self, features, rest):
        size = self.size
        skewed = tfb.SinhArcsinh(rest[:, :size], tf.exp(0.3 * rest[:, size : 2 * size]))
        lower = tfp.math.fill_triangular(rest[:, 2 * size : 2 * size + size * (size + 1) // 2])
        return {"bijector": tfb.Chain([tfb.ScaleMatvecTriL(tf.eye(size) + 0.5 * lower), skewed])}


@keras.saving.register_keras_serializable("test")
class Coupled(_Base):
    """RealNVP over a Keras 3 layer, as a function of the features."""

    def set_up(self, spec, feature_size):
        super().set_up(spec, feature_size)
        self.net = keras.layers.Dense(2 * (spec.size - 1), "tanh")

    def flow(self, features):
        def shift_and_log_scale(x, _):
            return tf.split(self.net(tf.concat([x, features], -1)), 2, -1)

        return tfb.RealNVP(1, shift_and_log_scale_fn=shift_and_log_scale)

    def extra(self, features, rest):
        return {"bijector": self.flow, "context": features}


@keras.saving.register_keras_serializable("test")
class Autoregressive(_Base):
    """MaskedAutoregressiveFlow over TFP's Keras 2 network, which takes the features by keyword."""

    def set_up(self, spec, feature_size):
        super().set_up(spec, feature_size)
        self.made = tfb.AutoregressiveNetwork(
            2,
            [spec.size],
            conditional=True,
            conditional_event_shape=[feature_size],
            hidden_units=[4],
            activation="tanh",
            kernel_initializer="random_normal",
        )

    def extra(self, features, rest):
        flow = tfb.MaskedAutoregressiveFlow(lambda x, **given: tf.tanh(self.made(x, **given)))
        return {"bijector": flow, "context": {"conditional_input": features}}


def _policy(action=_ACTION):
    keras.utils.set_random_seed(0)
    kinds = {"predicted": Predicted(), "coupled": Coupled(), "autoregressive": Autoregressive()}
    policy = ActorPolicy(_OBSERVATION, dict.fromkeys(kinds, action), networks.MLP((4,)), kinds)
    random = np.random.default_rng(0)
    for weight in policy.trainable_weights:
        weight.assign_add(random.normal(0, 0.2, weight.shape))
    return policy


class _Bandit(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 3).astype("f"), {}

    def step(self, action):
        return self.reset()[0], -float(np.sum((action - 0.5) ** 2)), True, False, {}


class ContractTest(absltest.TestCase):
    @suite.long
    def test_the_whole_contract(self):
        testing.check_policy(_policy())

    def test_a_step_scores_again_exactly_and_reaches_every_weight(self):
        policy, observations = _policy(), np.float32([[0.5, -1, 0], [1, 0.2, -0.7]])
        step = tf.nest.map_structure(np.asarray, policy.act(observations, seed=0))
        with tf.GradientTape() as tape:
            scores = policy.log_probs(observations, step.action, info=step.info)
        np.testing.assert_allclose(scores, step.log_prob, atol=1e-4)
        self.assertTrue(all(map(np.any, tape.gradient(scores, policy.trainable_weights))))

    @suite.long
    def test_a_returned_distribution_is_a_snapshot_that_can_be_rebatched(self):
        policy = _policy()
        observations = np.random.default_rng(1).uniform(-1, 1, (2, 3, 3)).astype("f")
        step = policy.act(observations, seed=0)
        before = distributions.detach(policy.distribution(observations))
        swapped = distributions.concat([before[1:], before[:1]])
        actions = {name: each[::-1] for name, each in step.action.items()}
        for weight in policy.trainable_weights:
            if weight.value.constraint is not None or weight is policy.trainable_weights[-1]:
                weight.assign_add(np.full(weight.shape, 0.5))
        np.testing.assert_allclose(swapped.log_prob(actions), step.log_prob[::-1], atol=1e-3)
        self.assertGreater(np.min(before.kl_divergence(policy.distribution(observations))), 1e-4)

    @suite.long
    def test_compiled_policy_holds_a_modules_weights_until_it_is_refreshed(self):
        policy = ActorPolicy(_OBSERVATION, _ACTION, networks.MLP((4,)), Autoregressive())
        compiled, observation = CompiledPolicy(policy), np.ones(3, "f")
        before = compiled.actions(observation, deterministic=True)
        for weight in policy.trainable_weights:
            weight.assign_add(np.full(weight.shape, 0.3))
        np.testing.assert_array_equal(compiled.actions(observation, deterministic=True), before)
        compiled.refresh()
        np.testing.assert_allclose(
            compiled.actions(observation, deterministic=True),
            policy.actions(observation, deterministic=True),
            atol=1e-5,
        )
        self.assertTrue(compiled.uses_litert)


@suite.long
class TrainingTest(parameterized.TestCase):
    @parameterized.parameters(
        (learners.PPO, Autoregressive, dict(rollout_steps=64, epochs=2)),
        (learners.PPO, Predicted, dict(rollout_steps=64, epochs=2)),
        (learners.PPO, Coupled, dict(rollout_steps=64, epochs=2)),
        (learners.TRPO, Autoregressive, dict(rollout_steps=64, epochs=1)),
        (learners.SAC, Coupled, dict(learning_starts=48, batch_size=16)),
    )
    def test_the_bijectors_weights_train(self, learner, kind, settings):
        env = _Bandit()
        policy = ActorPolicy(env.observation_space, env.action_space, networks.MLP((4,)), kind())
        before = [each.numpy() for each in policy.trainable_weights]
        learner(policy, env, xla=False, **settings).learn(64)
        # The torso gets its first gradient through the bijector too.
        for old, new in zip(before, policy.trainable_weights, strict=True):
            self.assertTrue(np.isfinite(new.numpy()).all())
            self.assertFalse(np.array_equal(old, new.numpy()), new.path)


@keras.saving.register_keras_serializable("test")
class Templated(_Base):
    """RealNVP over TFP's default network."""

    def set_up(self, spec, feature_size):
        super().set_up(spec, feature_size)
        self.flow = tfb.RealNVP(1, shift_and_log_scale_fn=tfb.real_nvp_default_template([4]))

    def extra(self, features, rest):
        return {"bijector": self.flow}


class _Stale(heads.Head):
    def set_up(self, spec, feature_size):
        self.scale = self.add_weight((2,), "ones", name="stale_scale")
        self.base = tfp.distributions.MultivariateNormalDiag(tf.zeros(2), self.scale)

    def distribution(self, features, temperature, mask):
        return tfp.distributions.TransformedDistribution(self.base, tfb.Shift(features[:, :2]))


class HeldObjectsTest(absltest.TestCase):
    @suite.long
    def test_a_templates_weights_are_listed_reached_and_saved(self):
        policy = ActorPolicy(_OBSERVATION, _ACTION, networks.MLP((4,)), Templated())
        self.assertLen(policy.trainable_weights, 8)
        for weight in policy.trainable_weights:
            weight.assign_add(np.full(weight.shape, 0.2))
        with tf.GradientTape() as tape:
            wanted = policy.log_probs(np.ones(3), [0.5, 1.0])
        self.assertNotIn(
            None, [g if g is None else 0 for g in tape.gradient(wanted, policy.trainable_weights)]
        )
        tfpolicies.save(policy, path := self.create_tempdir().full_path + "/policy.keras")
        np.testing.assert_allclose(tfpolicies.load(path).log_probs(np.ones(3), [0.5, 1.0]), wanted)

    def test_a_dependent_parts_bijector_is_held_still(self):
        action = {"first": Spec((), np.int64, 0, 1, "discrete"), "then": _ACTION}
        chosen = {"first": heads.Categorical(), "then": Coupled()}
        policy = ActorPolicy(
            _OBSERVATION, action, networks.MLP((4,)), chosen, depends_on={"then": ["first"]}
        )
        held, value = policy.distribution(np.ones(3)), {"first": 1, "then": [0.5, 1.0]}
        before = held.log_prob(value)
        for weight in policy.trainable_weights:
            weight.assign_add(np.full(weight.shape, 0.3))
        self.assertEqual(held.log_prob(value), before)

    def test_a_weight_that_tfp_has_read_once_is_refused_unless_it_was_stored(self):
        make = lambda: ActorPolicy(_OBSERVATION, Spec((2,)), networks.MLP((4,)), _Stale())
        self.assertRaisesRegex(ValueError, "does not depend on .*stale_scale", make)
        with migrations.rebuilding():
            self.assertLen(make().head.weights, 1)


class RefusalTest(absltest.TestCase):
    def refuse(self, base, extra, message):
        head = type("Bad", (base,), {"extra": extra})()
        with self.assertRaisesRegex(ValueError, message):
            ActorPolicy(_OBSERVATION, _ACTION, networks.MLP((4,)), head).act(np.zeros(3))

    def test_a_closure_over_the_features(self):
        def broadcasting(head, features, rest):
            made = functools.partial(head.made, conditional_input=features)
            return {"bijector": tfb.MaskedAutoregressiveFlow(made)}

        self.refuse(Autoregressive, broadcasting, "context=features")
        self.refuse(Coupled, lambda head, f, _: {"bijector": head.flow(f)}, "context=features")

    def test_a_network_that_the_head_does_not_hold(self):
        def extra(head, features, rest):
            return {"bijector": tfb.MaskedAutoregressiveFlow(tfb.AutoregressiveNetwork(2))}

        self.refuse(_Base, extra, "neither trained nor saved")


if __name__ == "__main__":
    absltest.main()
