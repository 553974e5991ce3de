import itertools

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import networks
from tfpolicies.learners.sac import soft_values
from tfpolicies.learners.sac.batches import Twins

ACTION = spaces.Dict(
    amount=spaces.Box(2, 12, (1,)), flag=spaces.MultiBinary(1), kind=spaces.Discrete(3, start=-1)
)
OBSERVATION = spaces.Dict(
    x=spaces.Box(-1, 1, (2,)), action_mask=spaces.Dict(kind=spaces.MultiBinary(3))
)
DRAWS = 40_000


class MixedTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("independent", None),
        ("continuous_child", {"amount": ["kind", "flag"]}),
        ("continuous_parent", {"kind": ["amount"], "amount": ["flag"]}),
    )
    def test_the_value_and_both_entropies_are_the_integrals(self, depends_on):
        keras.utils.set_random_seed(0)
        random = np.random.default_rng(0)
        policy = tfpolicies.ActorPolicy(
            OBSERVATION, ACTION, networks.MLP((4,), "tanh"), depends_on=depends_on
        )
        mixed = soft_values.for_policy(policy, None)
        critic = mixed.default_critic(networks.MLP((4,), "tanh"))
        for weight in policy.trainable_weights + critic.trainable_weights:
            weight.assign(random.normal(0, 0.18, weight.shape))
        seen = {
            "x": np.tile(np.float32([0.3, -0.8]), (DRAWS, 1)),
            "action_mask": {"kind": np.tile(np.int8([1, 0, 1]), (DRAWS, 1))},
        }
        noise = tf.constant(random.normal(size=(DRAWS, mixed.noise_size)), tf.float32)
        with tf.GradientTape() as tape:
            found = mixed.value(policy.distribution(seen), Twins([critic, critic]), seen, noise, 1)
            total = found.total(tf.constant([0.5, 2.0]))
        for gradient in tape.gradient(total, policy.trainable_variables):
            self.assertTrue(np.isfinite(gradient).all() and np.any(gradient))

        amounts = 2 + 10 * (np.arange(DRAWS)[:, None] + 0.5) / DRAWS
        q = continuous = discrete = mass = 0.0
        for flag, kind in itertools.product((0, 1), (-1, 1)):
            action = dict(amount=amounts, flag=np.full((DRAWS, 1), flag), kind=np.full(DRAWS, kind))
            parts = policy.distribution(seen).log_prob_parts(action)
            chances = np.exp(sum(parts.values())) * 10 / DRAWS
            mass += chances.sum()
            q += chances @ critic(seen, action).numpy()
            continuous -= chances @ (parts["amount"].numpy() + np.log(5))
            discrete -= chances @ (parts["flag"] + parts["kind"]).numpy()
        self.assertAlmostEqual(mass, 1, delta=1e-4)  # The grid misses nothing at the bounds.
        self.assertAlmostEqual(np.mean(found.q), q, delta=0.005)
        np.testing.assert_allclose(np.mean(found.entropy, 1), [continuous, discrete], atol=0.015)
        self.assertTrue(np.all(found.barrier >= np.log(4) - 1e-5))  # That of a uniform choice.
        targets = np.mean(found.entropy - found.entropy_error, axis=1)
        np.testing.assert_allclose(targets, [-1, np.log(4) / 2], rtol=1e-4)


if __name__ == "__main__":
    absltest.main()
