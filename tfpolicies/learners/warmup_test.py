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
    def test_the_actor_holds_still_then_eases_in_and_resumes_exactly(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        learner = sac(critic_warmup=30, optimizer=keras.optimizers.AdamW(weight_decay=0.1))
        policy, critic = learner.policy.get_weights(), learner.critics[0].get_weights()
        learner.learn(25).save(path)
        learner.learn(5)
        self.assertFalse(any(changed(learner.policy, policy)))
        self.assertTrue(all(changed(learner.critics[0], critic)))
        self.assertEqual(learner.temperature, 1.0)

        turns = []
        for _ in range(45):
            before = learner.policy.torso.get_weights()
            turns.append(any(changed(learner.learn(1).policy.torso, before)))
        # A share that grows evenly from 0 to 1 averages 1/4, then 3/4.
        np.testing.assert_allclose(np.reshape(turns, (3, 15)).mean(1), [0.25, 0.75, 1], atol=0.12)
        self.assertTrue(all(turns[30:]))
        self.assertTrue(all(changed(learner.policy, policy)))

        resumed = sac(critic_warmup=30, optimizer=keras.optimizers.AdamW(weight_decay=0.1))
        resumed.restore(path).learn(50)
        np.testing.assert_equal(resumed.policy.get_weights(), learner.policy.get_weights())
        self.assertEqual(resumed.temperature, learner.temperature)

    def test_refuses_a_negative_length(self):
        with self.assertRaisesRegex(ValueError, "critic_warmup: expected a number that is not"):
            sac(critic_warmup=-1)


if __name__ == "__main__":
    absltest.main()
