"""Learners that users write, and the parts that they hand to ours."""

import csv
import dataclasses
import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import learners, networks, values
from tfpolicies.specs import Spec
from tfpolicies.testing import CountingEnv
from tools import suite

_OBSERVED, _ACTION = CountingEnv().observation_space, spaces.Box(0, 4, (2,))
_ON_POLICY = dict(rollout_steps=8, batch_size=8, epochs=1, target_kl=None, xla=False)


def _env():
    return CountingEnv(action_space=_ACTION)


def _policy(**options):
    return tfpolicies.ActorPolicy(_OBSERVED, _ACTION, networks.MLP((4,), "tanh"), **options)


def _pool():
    return tfpolicies.ReplayPool({"x": Spec()}, 128)


def _sac(policy=None, env=None, **options):
    critic = values.ActionValue(_OBSERVED, _ACTION, networks.MLP((4,)))
    settings = dict(learning_starts=0, rollout_steps=1, updates=1, batch_size=4, xla=False)
    return learners.SAC(policy or _policy(), env, critic=critic, **settings, **options)


@dataclasses.dataclass(frozen=True)
class ImitationSettings(learners.Settings):
    jitter: float = 0.0
    label: str = "plain"


class Imitation(learners.Learner):
    """Has no environment: it fits the greedy action to 3."""

    settings_type = ImitationSettings

    def __init__(self, policy, **options):
        super().__init__(policy, **options)
        self.parts = {"optimizer": self.make_optimizer(policy.trainable_variables)}
        self.total, self.count = tf.Variable(0.0), 0
        self.best, self.pools = tf.Variable(np.inf), [_pool(), _pool()]
        self.update = self.compile(self.fit)

    def fit(self, observations):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.policy.actions(observations, deterministic=True) - 3) ** 2)
        self.parts["optimizer"].minimize(tape, loss)
        self.total.assign_add(loss)
        return loss

    def iterate(self):
        self.count += 1
        self.pools[self.count % 4 == 0].add_samples({"x": [0]})
        rows = self.random.random((1 + self.count % 2, 1), np.float32)
        return {"loss": self.update(rows), "count": self.count}

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state, episodes_continue):
        self.count = state["count"]


class _Scaled(keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape[-1:], "random_normal")

    def call(self, inputs):
        return inputs * self.scale


class CustomLearnerTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    @parameterized.parameters(
        lambda: dict(learning_rate=0.05, decay_steps=400),
        lambda: dict(optimizer=keras.optimizers.SGD(0.02, momentum=0.5)),
    )
    def test_it_learns_without_an_environment_logs_and_resumes_exactly(self, options):
        whole = Imitation(_policy(), **options()).learn(50, directory=self.folder)
        resumed = Imitation(_policy(), **options()).restore(self.folder / "checkpoint.zip")
        whole.learn(50, directory=self.folder)
        resumed.learn(50)
        np.testing.assert_equal(resumed.policy.get_weights(), whole.policy.get_weights())
        self.assertEqual((resumed.count, resumed.total.numpy()), (100, whole.total.numpy()))
        self.assertEqual(list(map(len, resumed.pools)), [75, 25])
        with open(self.folder / "metrics.csv") as file:
            rows = list(csv.DictReader(file))
        self.assertEqual(
            [(row["steps"], row["count"]) for row in rows], [("50",) * 2, ("100",) * 2]
        )
        self.assertLess(float(rows[-1]["loss"]), 0.01)

    def test_settings_are_checked(self):
        settings = Imitation(_policy(), jitter=-1, label="x").settings
        self.assertEqual((settings.jitter, settings.label), (-1.0, "x"))
        with self.assertRaisesRegex(TypeError, "Did you mean jitter"):
            Imitation(_policy(), jiter=1)
        with self.assertRaisesRegex(ValueError, "jitter: expected a finite number"):
            Imitation(_policy(), jitter="1")

    def test_mistakes_are_named(self):
        with self.assertRaisesRegex(NotImplementedError, "Learner must implement iterate"):
            learners.Learner(_policy()).learn(1)
        learner = Imitation(_policy())
        self.assertRaisesRegex(ValueError, "no env or collector", learner.collect, 1)
        learner.iterate = lambda: {"loss": np.zeros(3)}
        self.assertRaisesRegex(ValueError, "one number for each metric.*'loss'", learner.learn, 1)
        learner.get_state = lambda: {"steps": 1}
        self.assertRaisesRegex(ValueError, "'steps' is taken", learner.save, self.folder / "x")
        with tf.GradientTape() as tape:
            unrelated = learner.total**2
        with self.assertRaisesRegex(ValueError, "no gradient for any"):
            learner.parts["optimizer"].minimize(tape, unrelated)

    @parameterized.parameters(
        (dict(optimizer="adam"), TypeError, "Keras 3 optimizer"),
        (dict(optimizer=keras.optimizers.SGD(), learning_rate=1.0), ValueError, "its own learning"),
        (dict(pool=[]), TypeError, "SAC takes a pool"),
        (dict(collector=object()), TypeError, "expected a Collector"),
        ({}, ValueError, "expected an env or a collector"),
    )
    def test_bad_parts_are_refused(self, options, error, message):
        with self.assertRaisesRegex(error, message):
            learners.PPO(_policy(), **options)

    def test_ppo_refuses_a_collector_that_training_would_not_change(self):
        with self.assertRaisesRegex(ValueError, "collector: PPO needs it to act with the weights"):
            learners.PPO(_policy(), collector=learners.Collector(_policy(), _env()))

    def test_every_copy_of_an_optimizer_keeps_its_exclusions(self):
        optimizer = keras.optimizers.SGD(0.1, weight_decay=5.0)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        learner = learners.Learner(_policy(), optimizer=optimizer)
        for _ in range(2):
            weights = [keras.Variable([1.0], name=name) for name in ("kernel", "bias")]
            learner.make_optimizer(weights).apply([tf.zeros(1)] * 2)
            np.testing.assert_allclose(weights, [[0.5], [1.0]])

    def test_ppo_steps_with_the_given_optimizer_and_schedule(self):
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0], [0.1, 0.0])
        optimizer, policy = keras.optimizers.SGD(schedule), _policy()
        learner = learners.PPO(policy, _env(), optimizer=optimizer, **_ON_POLICY)

        def distance_moved():
            variables = [*policy.trainable_weights, *learner.critic.trainable_weights]
            before = [each.numpy() for each in variables]
            learner.learn(8)
            return float(tf.linalg.global_norm([new - old for new, old in zip(variables, before)]))

        self.assertAlmostEqual(distance_moved(), 0.1 * 0.5, places=5)  # The rate times the limit.
        self.assertEqual(distance_moved(), 0)
        self.assertEqual(int(optimizer.iterations), 2)

    def test_sac_takes_a_pool_a_collector_and_an_optimizer_and_resumes_into_them(self):
        def make():
            policy = _policy()
            fields = tfpolicies.ReplayPool.for_transitions(_OBSERVED, _ACTION, 1).fields
            pool = tfpolicies.ReplayPool({**fields, "log_prob": Spec()}, 32)
            collector = learners.Collector(tfpolicies.SmoothedPolicy(policy), [_env(), _env()], 0)
            optimizer = keras.optimizers.AdamW(0.01, weight_decay=5.0)
            options = dict(learn_temperature=False, temperature=0.5)
            return _sac(
                policy, pool=pool, collector=collector, optimizer=optimizer, **options
            ), pool

        (whole, _), (resumed, pool) = make(), make()
        whole.learn(8).save(self.folder / "half")
        resumed.restore(self.folder / "half").learn(8)
        whole.learn(8)
        np.testing.assert_equal(resumed.policy.get_weights(), whole.policy.get_weights())
        np.testing.assert_equal(pool.last_n_batch(32), whole.pool.last_n_batch(32))
        self.assertLen(pool, 16)
        self.assertAlmostEqual(whole.temperature, 0.5)  # Weight decay leaves it alone.

    @suite.long
    def test_sac_learns_from_a_pool_alone(self):
        pool = tfpolicies.ReplayPool.for_transitions(_OBSERVED, _ACTION, 300)
        rollout = learners.Collector(
            tfpolicies.UniformPolicy(_OBSERVED, _ACTION), _env(), 0
        ).collect(300)
        pool.add_rollout({**rollout, "reward": -np.abs(rollout["action"] - 3).sum(-1)})
        critic = values.ActionValue(_OBSERVED, _ACTION, networks.MLP((32,)))
        settings = dict(gamma=0.0, learning_rate=0.01, batch_size=32, actor_delay=1)
        learner = learners.SAC(_policy(normalize=True), pool=pool, critic=critic, **settings)
        action = learner.learn(400).policy.actions([1.0], deterministic=True)
        np.testing.assert_allclose(action, 3, atol=0.3)
        self.assertEqual(learner.steps, 400)
        with self.assertRaisesRegex(ValueError, "pool: expected a field 'action' shaped like"):
            _sac(pool=tfpolicies.ReplayPool.for_transitions(_OBSERVED, _OBSERVED, 1))
        self.assertRaisesRegex(ValueError, "needs experience", _sac)

    def test_a_rollout_s_invalid_steps_are_dropped_and_its_environments_kept_apart(self):
        pool = tfpolicies.ReplayPool({"reward": Spec()}, 8)
        flags = lambda *rows: np.array(rows, bool)
        rollout = {
            "reward": [[1, 10], [2, 20], [3, 30]],
            "terminated": flags([1, 0], [0, 0], [0, 0]),
            "truncated": flags([0, 0], [0, 0], [0, 0]),
            "valid": flags([1, 1], [0, 1], [1, 1]),
        }
        pool.add_rollout(rollout)
        rows = pool.last_n_batch(8, episode_indices=True)
        self.assertEqual(rows["reward"].tolist(), [1, 10, 20, 3, 30])
        self.assertEqual(rows["episode_index_forwards"].tolist(), [0, 0, 1, 0, 2])
        self.assertRaisesRegex(ValueError, "rollout/reward is missing", pool.add_rollout, {})

    def test_a_clone_is_independent_and_polyak_updates_average_it(self):
        online = values.StateValue(_OBSERVED, keras.Sequential([_Scaled()]), normalize=True)
        target, twin = learners.clone(online), learners.clone(online, reinitialize=True)
        np.testing.assert_equal(target.get_weights(), start := online.get_weights())
        self.assertNotEqual(float(twin([1.0])), float(online([1.0])))
        for weight in online.trainable_weights:
            weight.assign_add(np.ones(weight.shape))
        online.update_normalizer([[1.0], [5.0]])
        for _ in range(3):
            learners.polyak_update(target, online, 0.1)
        for old, new, live in zip(start, target.weights, online.weights, strict=True):
            wanted = old + 1 - 0.9**3 if live.trainable else live.numpy()
            np.testing.assert_allclose(new.numpy(), wanted, rtol=1e-5, atol=1e-6)
        self.assertRaisesRegex(ValueError, "shapes", learners.polyak_update, _policy(), online, 1)

    def test_a_stray_axis_in_a_formula_is_refused(self):
        with self.assertRaisesRegex(ValueError, "advantage: expected shape"):
            learners.clipped_objective(np.ones(4), np.ones((4, 1)))
        with self.assertRaisesRegex(ValueError, "values: expected shape"):
            learners.generalized_advantages(np.ones(4), *[np.ones((4, 1))] * 4)

    @parameterized.parameters(
        (lambda **options: values.StateValue(_OBSERVED, **options), ()),
        (lambda **options: values.ActionValue(_OBSERVED, _ACTION, **options), ([1.0, 3.0],)),
        (
            lambda **options: values.DiscreteActionValues(
                _OBSERVED, spaces.Discrete(3), dueling=True, **options
            ),
            (),
        ),
    )
    def test_a_critic_saves_and_loads(self, make, actions):
        torso = networks.Recurrent(3, before=networks.MLP((2,), trainable=True))
        critic = make(torso=torso, normalize=True)
        critic.update_normalizer([[1.0], [4.0]])
        torso.before.trainable = False
        tfpolicies.save(critic, self.folder / "critic.keras")
        loaded = tfpolicies.load(self.folder / "critic.keras")
        np.testing.assert_array_equal(loaded([2.0], *actions), critic([2.0], *actions))
        self.assertEqual(*([w.trainable for w in each.weights] for each in (loaded, critic)))


if __name__ == "__main__":
    absltest.main()
