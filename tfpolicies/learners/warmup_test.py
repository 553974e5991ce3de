import pathlib
import tempfile

import gymnasium
import keras
import numpy as np
from absl.testing import absltest

import tfpolicies
from tfpolicies import learners, networks, values


def sac(**settings):
    keras.utils.set_random_seed(0)
    env = gymnasium.make("Pendulum-v1")
    spaces = env.observation_space, env.action_space
    torso = keras.Sequential([keras.layers.Dense(2), keras.layers.BatchNormalization()])
    policy = tfpolicies.ActorPolicy(*spaces, torso, normalize=True)
    critic = values.ActionValue(*spaces, networks.MLP((2,), "tanh"), normalize=True)
    return learners.SAC(
        policy, env, critic=critic, batch_size=4, learning_starts=2, capacity=128, xla=False,
        **settings,
    )  # fmt: skip


def changed(model, before):
    return [not np.array_equal(*pair) for pair in zip(model.get_weights(), before, strict=True)]


class WarmupTest(absltest.TestCase):
    def test_the_actor_holds_still_then_learns_and_resumes_exactly(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        learner = sac(critic_warmup=8, optimizer=keras.optimizers.AdamW(weight_decay=0.1))
        policy, critic = learner.policy.get_weights(), learner.critics[0].get_weights()
        learner.learn(5).save(path)
        learner.learn(3)
        self.assertFalse(any(changed(learner.policy, policy)))
        self.assertTrue(all(changed(learner.critics[0], critic)))
        self.assertEqual(learner.temperature, 1.0)

        learner.learn(3)
        self.assertTrue(all(changed(learner.policy, policy)))

        weights, temperature = learner.policy.get_weights(), learner.temperature
        learner.restore(path).learn(6)
        np.testing.assert_equal(learner.policy.get_weights(), weights)
        self.assertEqual(learner.temperature, temperature)

    def test_the_actor_first_imitates_the_pool_and_then_follows_the_rewards(self):
        spaces = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)
        policy = tfpolicies.ActorPolicy(*spaces, networks.MLP(()))
        pool = tfpolicies.ReplayPool.for_transitions(*spaces, 10)
        action = np.array([0] * 9 + [1])  # The rare action pays more.
        rows = {name: np.zeros((10, 1, *x.shape), x.dtype) for name, x in pool.fields.items()}
        rows["action"][:, 0], rows["reward"][:, 0], rows["terminated"][:] = action, 9 + action, True
        pool.add_rollout(rows)
        learner = learners.SAC(
            policy, pool=pool, critic=values.DiscreteActionValues(*spaces, networks.MLP(())),
            critic_warmup=150, learning_rate=0.1, temperature=0.1, learn_temperature=False,
            xla=False,
        )  # fmt: skip
        self.assertEqual(learner.learn(190).policy.actions([0.0], deterministic=True), 0)
        self.assertEqual(learner.learn(600).policy.actions([0.0], deterministic=True), 1)

    def test_refuses_a_negative_length(self):
        with self.assertRaisesRegex(ValueError, "critic_warmup: expected a number that is not"):
            sac(critic_warmup=-1)


if __name__ == "__main__":
    absltest.main()
