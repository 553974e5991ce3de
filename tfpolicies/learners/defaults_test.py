"""The shortest program learns a task in raw units, and stored runs keep their own defaults."""

import dataclasses
import pathlib
import tempfile
from unittest import mock

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import heads, learners, networks, testing
from tfpolicies.learners import defaults, factory, presets, scaling
from tools import suite

FRESH = defaults.Situation(1, dimensions=2, has_choices=False, has_pictures=False, is_trained=False)
TINY = dict(rollout_steps=16, epochs=1, xla=False)


class Pricing(gymnasium.Env):
    """Pays in thousands for a price that follows a cost near 3,000. The best return is 0."""

    observation_space, action_space = spaces.Box(0, 20_000, (1,)), spaces.Box(0, 500, (1,))

    def __init__(self, wild_step=0):
        self.left = wild_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cost = self.np_random.uniform(2800, 3200, 1).astype(np.float32)
        return self.cost, {}

    def step(self, action):
        self.left -= 1
        reward = -1000 * abs(float(action[0] - (self.cost[0] - 2750)))
        return self.cost, -1e15 if self.left == 0 else reward, True, False, {}


def actor(env, torso=None, head=None):
    return tfpolicies.ActorPolicy(env.observation_space, env.action_space, torso, head)


def error_of(policy):
    """Against 100 for the best constant price."""
    costs = np.linspace(2800, 3200, 21, dtype=np.float32)[:, None]
    return np.abs(policy.actions(costs, deterministic=True) - (costs - 2750)).mean()


def trained(env):
    """As if elsewhere: it has no statistics, and acts sharply."""
    head = heads.Gaussian(scale="global", init_scale=0.01)
    policy = actor(env, networks.MLP((16,)), head)
    policy.set_weights([each * 1.01 if each.ndim == 2 else each for each in policy.get_weights()])
    return policy


class RulesTest(parameterized.TestCase):
    @parameterized.parameters((1, 2048, 256), (256, 8, 256), (4096, 8, 1024))
    def test_ppo_s_rollout_fits_the_rows(self, num_envs, steps, batch_size):
        found = defaults.ppo(FRESH._replace(num_envs=num_envs), {})
        self.assertEqual((found["rollout_steps"], found["batch_size"]), (steps, batch_size))

    @parameterized.product(num_envs=(1, 3, 17, 1024), given=({}, {"rollout_steps": 5}))
    def test_sac_makes_an_update_a_step(self, num_envs, given):
        found = defaults.sac(FRESH._replace(num_envs=num_envs), given, False) | given
        self.assertBetween(found["updates"] - found["rollout_steps"] * num_envs, 0, 1)

    def test_sac_sums_fewer_rewards_for_wide_actions(self):
        found = [defaults.sac(FRESH._replace(dimensions=n), {}, False) for n in (6, 8)]
        self.assertEqual(
            [(x.get("n_step"), x["target_entropy"]) for x in found], [(None, -3), (1, -8)]
        )

    @parameterized.parameters((True, {}, 0.01), (False, {}, 0), (True, {"target_kl": 1.0}, 0))
    def test_only_a_trained_q_policy_s_choices_are_held(self, has_q_values, given, share):
        situation = FRESH._replace(has_choices=True, is_trained=True, has_q_values=has_q_values)
        self.assertEqual(defaults.ppo(situation, given)["most_changed_choices"], share)

    def test_a_given_setting_and_a_subclass_s_default_win(self):
        @dataclasses.dataclass(frozen=True)
        class Settings(learners.PPO.settings_type):
            rollout_steps: int = 5

        class Mine(learners.PPO):
            settings_type = Settings

        env = testing.CountingEnv()
        settings = Mine(actor(env, networks.MLP(())), env, entropy_cost=0.5).settings
        self.assertEqual((settings.rollout_steps, settings.entropy_cost), (5, 0.5))

    @parameterized.parameters(
        (dict(n_steps=128), "Did you mean rollout_steps"),
        (dict(batch_size=1), "makes every advantage 0"),
    )
    def test_refusals(self, settings, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            learners.PPO(actor(Pricing(), networks.MLP(())), Pricing(), **settings)

    def test_every_preset_has_valid_settings(self):
        for (algo, _), preset in presets._TASKS.items():
            own = preset.keys() - {"steps", *factory._NETWORK_OPTIONS}
            settings = factory.LEARNERS[algo].settings_type(**{name: preset[name] for name in own})
            self.assertEqual(
                {name: getattr(settings, name) for name in own}, {x: preset[x] for x in own}
            )


class RewardScaleTest(parameterized.TestCase):
    def scale(self, *rollouts):
        scale = scaling.RewardScale(0.9, 1)
        for rewards in rollouts:
            ended = np.ones((len(rewards), 1), bool)
            rollout = {
                "reward": np.float32(rewards)[:, None],
                "terminated": ended,
                "truncated": ended,
            }
            scale.update(rollout, lambda rows: rows)
        return scale

    @parameterized.parameters(1e-9, 1.0, 1e9)
    def test_a_few_wild_rewards_move_no_scale_and_more_do(self, unit):
        usual = unit * np.resize([1.0, -1.0], 1000)
        scale = self.scale([0, 1e10 * unit], [*usual, 1e10 * unit, -1e10 * unit])
        np.testing.assert_allclose(scale.normalize(usual), usual / unit, rtol=1e-2)
        np.testing.assert_allclose(scale.bound(unit * np.array([1, 1e10]), 1), [1, 10], rtol=1e-2)
        often = self.scale([*usual, 1e10 * unit], [1e10 * unit] * 4)
        np.testing.assert_allclose(often.bound(np.array([1e10 * unit]), 1), [5], rtol=1e-5)

    def test_rewards_that_hardly_vary_stay_apart(self):
        rewards = np.float32([999, 1000, 1001])
        self.assertLen(set(self.scale(rewards).normalize(rewards)), 3)


class LearningTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    def test_ppo_learns_raw_units_in_spite_of_a_wild_reward(self):
        policy = actor(Pricing(), networks.MLP((64, 64)))
        learners.PPO(policy, Pricing(wild_step=3000)).learn(2e4)
        self.assertLess(error_of(policy), 25)

    @suite.long
    @parameterized.parameters(
        (learners.PPO, 1, 20_000),
        (learners.PPO, 1000, 100_000),
        (learners.TRPO, 1, 60_000),
        (learners.SAC, 1, 3000),
        (learners.SAC, 1000, 5000),
    )
    def test_the_shortest_program_learns(self, kind, count, steps):
        envs = [Pricing(wild_step=2 if index == 0 else 0) for index in range(count)]
        self.assertLess(error_of(kind(actor(envs[0]), envs).learn(steps).policy), 25)

    def test_the_first_and_the_last_rollout_train_and_none_after_the_decay(self):
        learner = learners.PPO(
            actor(Pricing(), networks.MLP(())), Pricing(), decay_steps=32, **TINY
        )
        for steps in (16, 32):
            before = learner.policy.trainable_variables[0].numpy()
            self.assertEqual(learner.learn(16).steps, steps)
            self.assertLess(learner.history[-1]["kl"], 1e-6)  # It acted with these statistics.
            self.assertFalse(np.array_equal(learner.policy.trainable_variables[0], before))
        self.assertRaisesRegex(ValueError, "run out by step 32", learner.learn, 1)

    def test_rounding_up_many_short_calls_does_not_use_up_the_decay(self):
        policy = actor(Pricing(), networks.MLP(()))
        learner = learners.PPO(policy, Pricing(), decay_steps=30, **TINY)
        self.assertEqual([learner.learn(10).steps for _ in range(3)], [16, 32, 48])

    def test_a_fixed_temperature_wins_over_a_checkpoint_s(self):
        def build(**settings):
            return learners.SAC(actor(Pricing(), networks.MLP(())), Pricing(), **settings)

        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        build().save(path)
        restored = build(temperature=0.25, learn_temperature=False).restore(path)
        self.assertAlmostEqual(restored.temperature, 0.25)

    def test_an_update_that_would_wreck_a_trained_policy_is_cut_short(self):
        env = gymnasium.make("Pendulum-v1")
        policy = trained(env)
        start = learners.clone(policy)
        rows = learners.Collector(policy, env, 1).collect(256)["observation"][:, 0]
        learner = learners.PPO(policy, env, rollout_steps=256, learning_rate=0.01, xla=False)
        row = learner.learn(256).history[-1]
        self.assertLess(row["step_fraction"], 0.2)
        self.assertLessEqual(row["kl"], learner.settings.target_kl)
        # Exactly, and on other rows. Feeding its statistics would change it far more.
        kl = np.mean(start.distribution(rows).kl_divergence(policy.distribution(rows)))
        self.assertBetween(kl, 1e-5, 4 * learner.settings.target_kl)

    def test_sac_first_teaches_its_critics_the_values_of_a_trained_policy(self):
        policy = trained(Pricing())
        before = policy.actions([3000.0], seed=0)
        learner = learners.SAC(policy, Pricing(), rollout_steps=2, xla=False).learn(4)
        self.assertIn("critic_loss", learner.history[-1])
        np.testing.assert_array_equal(policy.actions([3000.0], seed=0), before)

    def test_a_resume_keeps_the_defaults_that_the_run_began_with(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        first = learners.PPO(actor(Pricing(), networks.MLP(())), Pricing(), **TINY).learn(16)
        first.save(path)
        second = learners.PPO(first.policy, Pricing(), **TINY)
        self.assertNotEqual(second.settings, first.settings)  # The policy is trained now.
        self.assertEqual(second.restore(path).settings, first.settings)


class ForEnvTest(parameterized.TestCase):
    @parameterized.parameters(
        (Pricing, {}, "sac"),
        (Pricing, {"memory": "gru"}, "ppo"),
        (testing.HybridEnv, {}, "ppo"),
        (testing.BitFlipEnv, {}, "sac"),
        (testing.BitFlipEnv, {"epochs": 2}, "ppo"),
    )
    def test_the_algorithm(self, make_env, given, algo):
        self.assertEqual(factory.choose(make_env(), None, None, given)[0], algo)

    def test_a_preset_is_shared_among_the_environments_and_yields_to_settings(self):
        envs = [gymnasium.make("CartPole-v1") for _ in range(4)]
        settings = learners.for_env(envs, 5000, gamma=0.5).settings
        expected = presets.find("ppo", "CartPole-v1")["rollout_steps"] // 4, 0.5, 5000
        self.assertEqual((settings.rollout_steps, settings.gamma, settings.decay_steps), expected)

    def test_the_rate_falls_over_the_preset_s_steps(self):
        settings = learners.for_env(gymnasium.make("Acrobot-v1")).settings
        self.assertEqual(settings.decay_steps, presets.find("ppo", "Acrobot-v1")["steps"])

    def test_the_seed_alone_sets_the_weights_and_a_mask_is_found(self):
        def build():
            env = testing.CountingEnv()
            env.action_masks = lambda: [0, 1]
            return learners.for_env(env, seed=3, hidden_sizes=[2], decay=False)

        first, second = build(), build()
        np.testing.assert_equal(first.policy.get_weights(), second.policy.get_weights())
        self.assertIn("action_mask", first.policy.observation_spec)
        self.assertIsNone(first.settings.decay_steps)

    def test_mixed_actions_under_sac_depend_on_their_choices(self):
        learner = learners.for_env(testing.HybridEnv(), algo="SAC", priority_exponent=0.6)
        self.assertEqual((learner.target_entropy, learner.settings.recency), (-0.5, 1))
        self.assertEqual(list(learner.policy.parent_paths[("force",)]), [("tool",)])

    def test_pictures_get_ppo_on_a_cpu_and_incremental_checkpoints_under_sac(self):
        env = Pricing()
        env.observation_space = spaces.Box(0, 255, (36, 36, 3))
        self.assertEqual(factory.choose(env, None, None, {})[0], "ppo")
        self.assertTrue(factory.choose(env, "sac", None, {})[1]["incremental_checkpoints"])

    @parameterized.parameters(
        (dict(algo="dqn"), "algo: expected one of"),
        (dict(head="normal"), "head: expected one of"),
        (dict(decay=True, decay_steps=5), "only one of the two"),
        (dict(policy=mock.Mock(), memory="gru"), "memory: it cannot be set"),
    )
    def test_refusals(self, options, message):
        self.assertRaisesRegex(ValueError, message, learners.for_env, Pricing(), **options)


if __name__ == "__main__":
    absltest.main()
