import pathlib
import tempfile

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies import heads, learners, networks, values
from tfpolicies.learners.sac.batches import Transitions
from tfpolicies.learners.sac.reference import ReferencePolicy
from tools import suite


def sac(**settings):
    keras.utils.set_random_seed(0)
    env = gymnasium.make("Pendulum-v1")
    spaces = env.observation_space, env.action_space
    torso = keras.Sequential([keras.layers.Dense(2), keras.layers.BatchNormalization()])
    policy = tfpolicies.ActorPolicy(*spaces, torso, normalize=True)
    critic = values.ActionValue(*spaces, networks.MLP((2,), "tanh"), normalize=True)
    small = dict(batch_size=4, learning_starts=2, capacity=128, xla=False)
    usual = {name: x for name, x in suite.PLAIN_SAC.items() if name != "learning_rate"}
    return learners.SAC(policy, env, critic=critic, **usual | small | settings)


def changed(model, before):
    return [not np.array_equal(*pair) for pair in zip(model.get_weights(), before, strict=True)]


class WarmupTest(parameterized.TestCase):
    def test_a_warm_up_without_updates_is_refused(self):
        self.assertRaisesRegex(ValueError, "past learning_starts", sac, critic_warmup=2)

    def test_the_actor_holds_still_then_learns_and_resumes_exactly(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        learner = sac(critic_warmup=8, optimizer=keras.optimizers.AdamW(weight_decay=0.1))
        policy, critic = learner.policy.get_weights(), learner.critics[0].get_weights()
        learner.learn(5).save(path)
        learner.learn(3)
        self.assertFalse(any(changed(learner.policy, policy)))
        self.assertTrue(all(changed(learner.critics[0], critic)))
        self.assertEqual(learner.temperature, 1.0)
        self.assertContainsSubset(["actor_loss", "entropy"], learner.history[-1])

        learner.learn(3)
        self.assertTrue(all(changed(learner.policy, policy)))

        weights, temperature = learner.policy.get_weights(), learner.temperature
        learner.restore(path).learn(6)
        np.testing.assert_equal(learner.policy.get_weights(), weights)
        self.assertEqual(learner.temperature, temperature)

    def test_a_resume_keeps_the_reference_or_else_takes_the_restored_policy(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        warm, plain = sac(critic_warmup=4, learning_rate=0.1), sac(learning_rate=0.1)
        warm.learn(7).save(folder / "warm")
        weights = warm.learn(3).policy.get_weights()
        plain.restore(folder / "warm").learn(2).save(folder / "plain")

        restored = warm.restore(folder / "plain").policy.trainable_variables[-1].numpy()
        np.testing.assert_array_equal(warm.learn(1)._reference.get()[-1], restored)
        np.testing.assert_equal(
            warm.restore(folder / "warm").learn(3).policy.get_weights(), weights
        )

    @suite.long
    def test_the_actor_leaves_its_start_only_as_the_weight_fades(self):
        spaces = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)
        policy = tfpolicies.ActorPolicy(*spaces, networks.MLP(()))
        pool = tfpolicies.ReplayPool.for_transitions(*spaces, 2)
        action = np.array([0, 1])
        rows = {name: np.zeros((2, 1, *x.shape), x.dtype) for name, x in pool.fields.items()}
        rows["action"][:, 0], rows["reward"][:, 0], rows["terminated"][:] = action, 9 + action, True
        pool.add_rollout(rows)
        learner = learners.SAC(
            policy, pool=pool, critic=values.DiscreteActionValues(*spaces, networks.MLP(())),
            critic_warmup=150, learning_rate=0.1, temperature=0.1, learn_temperature=False,
            normalize_rewards=False, log_barrier=0, actor_delay=1, weight_decay=0, xla=False,
        )  # fmt: skip
        policy.trainable_variables[-1].assign([2.0, 0.0])  # After the learner was made.
        for steps in (230, 600):
            chances = learner.learn(steps - learner.steps).policy.distribution([0.0]).prob(action)
            # The maximiser of Q - weight * KL + temperature * entropy, in closed form.
            weight = 0.5 * (9 + chances[1]) * (150 / steps) ** 2
            best = (1 - 2 * weight) / (weight + 0.1)
            self.assertAlmostEqual(np.log(chances[1] / chances[0]), best, delta=0.1)

    @parameterized.parameters(heads.Gaussian, heads.Beta, lambda: heads.Flow(hidden_sizes=(4,)))
    def test_the_reference_keeps_every_weight_of_its_policy(self, head):
        keras.utils.set_random_seed(0)
        box = gymnasium.spaces.Box(0, 5, (2,))
        policy = tfpolicies.ActorPolicy(box, box, networks.MLP((3,)), head(), normalize=True)
        start, reference = learners.clone(policy), ReferencePolicy(policy)
        random = np.random.default_rng(0)
        rows = random.uniform(0, 5, (4, 2)).astype(np.float32)
        policy.update_normalizer(rows)
        for weight in policy.trainable_variables:
            weight.assign_add(random.normal(0, 0.3, weight.shape).astype(np.float32))
        batch = Transitions(
            dict(observation=rows, action=rows, next_observation=rows, discount=tf.ones(4))
        )
        found = tf.function(lambda: reference.divergence(batch), autograph=False)()
        expected = policy.distribution(rows).kl_divergence(start.distribution(rows))
        self.assertGreater(np.min(expected), 1e-3)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)

    @suite.long
    def test_the_temperature_does_not_sink_while_the_reference_holds_the_entropy_up(self):
        learner = sac(critic_warmup=8, temperature=1e-4, learning_rate=0.05, target_entropy=-9.0)
        self.assertAlmostEqual(learner.learn(20).temperature, 1e-4, delta=1e-9)

    def test_refuses_a_negative_length(self):
        with self.assertRaisesRegex(ValueError, "critic_warmup: expected a number that is not"):
            sac(critic_warmup=-1)


if __name__ == "__main__":
    absltest.main()
