"""SAC with mixed actions, memory, hindsight and priorities."""

import pathlib
import tempfile

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.learners.sac import soft_values
from tfpolicies.specs import Spec
from tfpolicies.testing import BitFlipEnv, CountingEnv, HybridEnv, MemoryEnv
from tools import suite

QUICK = suite.PLAIN_SAC | dict(
    batch_size=64, learning_starts=100, learning_rate=1e-2, rollout_steps=8, updates=8
)
BOX = spaces.Box(-1, 1, (1,))


def sac(env, memory=False, depends_on=None, **settings):
    keras.utils.set_random_seed(0)

    def torso():
        return networks.Recurrent(8, after=networks.MLP((8,))) if memory else networks.MLP((32, 32))

    policy = tfpolicies.ActorPolicy(
        env.observation_space, env.action_space, torso(), depends_on=depends_on
    )
    critic = soft_values.for_policy(policy, None).default_critic(torso())
    return learners.SAC(policy, env, critic=critic, **{**QUICK, **settings})


class LastAction(tfpolicies.PolicyWrapper):
    """Is more random after a positive action."""

    def __init__(self, policy):
        super().__init__(policy, state_space={"last": Spec()})

    def pure_step(self, rows, noise):
        step = super().pure_step(rows._replace(temperature=tf.exp(rows.state["last"])), noise)
        return step._replace(state={**step.state, "last": step.action[:, 0]})

    def pure_distribution(self, rows):
        return super().pure_distribution(rows._replace(temperature=tf.exp(rows.state["last"])))


class PartsTest(parameterized.TestCase):
    @suite.long
    def test_mixed_actions_beat_the_short_sighted_policy(self):
        learner = sac(
            HybridEnv(), depends_on={"force": ["tool"]}, gamma=0.8, tau=0.05, temperature=0.1
        ).learn(2500)
        self.assertGreater(learners.evaluate(learner.policy, HybridEnv(), 50).mean(), 7.3)
        row = learner.history[-1]
        self.assertNotAlmostEqual(row["temperature"], row["discrete_temperature"], places=3)
        self.assertAlmostEqual(row["entropy"], -1, delta=0.4)
        self.assertAlmostEqual(row["discrete_entropy"], np.log(3) / 2, delta=0.2)

    @suite.long
    def test_memory_recalls_a_cue(self):
        settings = dict(sequence_length=4, burn_in=1, n_step=2, tau=0.05, temperature=0.05)
        learner = sac(MemoryEnv(3), memory=True, **settings).learn(800)
        self.assertEqual(learners.evaluate(learner.policy, MemoryEnv(3), 30).mean(), 1)

    @suite.long
    def test_hindsight_flips_bits(self):
        settings = dict(gamma=0.9, tau=0.05, temperature=0.1, learning_rate=5e-3, batch_size=128)
        learner = sac(BitFlipEnv(7), hindsight="future", log_barrier=0.1, **settings).learn(3000)
        returns = learners.evaluate(learner.policy, BitFlipEnv(7), 50)
        self.assertGreater(np.mean(returns > -7), 0.8)

    @suite.long
    @parameterized.parameters((0.0, 0.0), (0.1, 1.0))
    def test_the_barrier_revives_an_action_whose_chance_has_sunk(self, log_barrier, expected):
        choice = spaces.Discrete(2)
        pool, zeros = tfpolicies.ReplayPool.for_transitions(BOX, choice, 2), np.zeros((2, 1))
        rows = dict(observation=zeros, next_observation=zeros, action=[0, 1], reward=[0, 1])
        pool.add_samples({**rows, "terminated": [1, 1], "truncated": [0, 0]})
        policy = tfpolicies.ActorPolicy(BOX, choice, networks.MLP(()))
        policy.trainable_weights[-1].assign([15, -15])
        learners.SAC(
            policy, pool=pool, log_barrier=log_barrier, learning_rate=0.2, temperature=0.1,
            critic=soft_values.for_policy(policy, None).default_critic(networks.MLP(())),
            learn_temperature=False, updates=10, critic_warmup=0, actor_delay=1, weight_decay=0,
            normalize_rewards=False,
        ).learn(20)  # fmt: skip
        self.assertAlmostEqual(np.exp(policy.log_probs([0.0], 1)), expected, delta=0.02)

    @suite.long
    @parameterized.parameters((0.0, 0.25), (1.0, 0.1))
    def test_importance_weights_undo_the_priorities(self, importance_exponent, expected):
        # A tenth of the rows pay 1. Drawn by their error, Q settles where 9 Q^2 = (1 - Q)^2.
        keras.utils.set_random_seed(0)
        choice = spaces.Discrete(1)
        pool, zeros = tfpolicies.ReplayPool.for_transitions(BOX, choice, 200), np.zeros(200, int)
        rows = dict(observation=zeros[:, None], next_observation=zeros[:, None], action=zeros)
        pool.add_samples(
            {**rows, "reward": np.arange(200) < 20, "terminated": zeros + 1, "truncated": zeros}
        )
        policy = tfpolicies.ActorPolicy(BOX, choice, networks.MLP(()))
        learner = learners.SAC(
            policy, pool=pool, priority_exponent=1, importance_exponent=importance_exponent,
            critic=soft_values.for_policy(policy, None).default_critic(networks.MLP(())),
            learning_rate=1e-2, decay_steps=100, updates=6, normalize_rewards=False,
        ).learn(100)  # fmt: skip
        self.assertAlmostEqual(float(learner.critics[0]([0.0])[0]), expected, delta=0.02)

    @parameterized.named_parameters(
        (
            "mixed_with_memory",
            HybridEnv,
            dict(memory=True, depends_on={"force": ["tool"]}, dynamics_cost=0.1, weight_decay=0.1),
        ),
        ("goals", lambda: BitFlipEnv(4), dict(hindsight="future", n_step=2, capacity=30)),
        ("goals_with_memory", lambda: BitFlipEnv(4), dict(hindsight="final", memory=True)),
    )
    def test_resumes_bit_for_bit(self, make_env, options):
        if options.get("memory") and not suite.IS_LONG:
            self.skipTest("make test-long runs this")
        options = dict(
            priority_exponent=0.6, sequence_length=3, burn_in=2, learning_starts=8, batch_size=8,
            updates=1, incremental_checkpoints=True, xla=False, **options,
        )  # fmt: skip
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        whole = sac(make_env(), **options)
        fresh = [each.numpy() for each in whole.policy.trainable_weights]
        for _ in range(2):
            whole.learn(24).save(path)
        resumed = sac(make_env(), **options).restore(path)
        for each in (whole, resumed):
            each.learn(32)
        for get in (lambda x: x.policy.get_weights(), lambda x: x.critics[1].get_weights()):
            np.testing.assert_equal(get(resumed), get(whole))
        for weight, old in zip(whole.policy.trainable_weights, fresh):
            self.assertFalse(np.array_equal(weight.numpy(), old), weight.path)

    @suite.long
    def test_a_warm_start_with_memory_and_the_default_critic(self):
        env = CountingEnv(5, action_space=BOX)
        policy = tfpolicies.SmoothedPolicy(
            tfpolicies.ActorPolicy(env.observation_space, BOX, networks.Recurrent(2))
        )
        learner = learners.SAC(policy, env, critic_warmup=4, rollout_steps=2, xla=False).learn(8)
        self.assertNotEqual(learner.critics[0].state_spec, ())
        self.assertTrue(np.isfinite(learner.history[-1]["actor_loss"]))

    def test_refuses_a_memory_of_what_the_policy_drew(self):
        env = CountingEnv(action_space=BOX)
        plain = tfpolicies.ActorPolicy(env.observation_space, BOX, networks.MLP(()))
        seen = spaces.Dict(observation=env.observation_space, latent=BOX)
        latent = tfpolicies.LatentPolicy(plain, tfpolicies.ActorPolicy(seen, BOX, networks.MLP(())))
        for policy in (latent, LastAction(plain)):
            with self.assertRaisesRegex(ValueError, "what the policy drew"):
                learners.SAC(policy, env)

    def test_hindsight_says_what_it_lacks(self):
        with self.assertRaisesRegex(ValueError, "keys 'achieved_goal'"):
            sac(CountingEnv(), hindsight="future")
        with self.assertRaisesRegex(ValueError, "hindsight: expected one of"):
            sac(BitFlipEnv(), hindsight=True)
        env = BitFlipEnv()
        env.compute_reward = None
        with self.assertRaisesRegex(ValueError, "with a compute_reward"):
            sac(env, hindsight="final")
        scaled = gymnasium.wrappers.TransformReward(BitFlipEnv(), lambda reward: reward / 2)
        with self.assertRaisesRegex(ValueError, "differ from its compute_reward"):
            sac(scaled, hindsight="final").learn(8)

    def test_hindsight_is_on_where_it_works(self):
        policy = tfpolicies.ActorPolicy(BitFlipEnv().observation_space, BitFlipEnv().action_space)
        self.assertEqual(learners.SAC(policy, BitFlipEnv()).settings.hindsight, "future")


if __name__ == "__main__":
    absltest.main()
