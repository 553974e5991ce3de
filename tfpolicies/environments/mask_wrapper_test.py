"""Gymnasium's three-valued masks, and the wrapper under Gymnasium's own tools."""

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import tfpolicies
from tfpolicies import learners, networks, testing, values
from tfpolicies.testing import CountingEnv
from tools import suite

FLAGS = spaces.MultiBinary(3)
FORCED, PLAIN = {(0, 1, 0), (0, 1, 1)}, {(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1)}


class Masked(CountingEnv):
    """Gives the masks in turn. It reuses its observation and its info."""

    def __init__(self, masks, action_space=FLAGS):
        super().__init__(len(masks), action_space=action_space)
        self._masks, self._count, self._info = masks, np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        return self._show(super().reset(seed=seed)[0]), self._info

    def step(self, action):
        count, *rest, _ = super().step(action)
        return self._show(count), *rest, self._info

    def _show(self, count):
        self._count[:] = count
        self._info["action_mask"] = self._masks[int(count[0]) % len(self._masks)]
        return self._count


def actor(observation_space, action_space=FLAGS, **options):
    policy = tfpolicies.ActorPolicy(observation_space, action_space, networks.MLP((4,)), **options)
    random = np.random.default_rng(0)
    for weight in policy.trainable_variables:
        weight.assign(random.normal(0, 0.3, weight.shape))
    return policy


def distinct(actions):
    return {tuple(row) for row in np.reshape(actions, (len(actions), -1)).tolist()}


class ThreeValuedTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("gymnasiums", np.int8([[0, 1, 2], [1, 0, 1]])),
        ("sb3_contribs", np.bool_([[1, 0, 0, 1, 1, 1], [0, 1, 1, 0, 0, 1]])),
        ("pairs", [[[1, 0], [0, 1], [1, 1]], [[0, 1], [1, 0], [0, 1]]]),
    )
    def test_a_mask_that_forces_every_flag_holds(self, masks):
        env = learners.ActionMaskWrapper(Masked(masks))
        seen = [env.reset()[0], env.step(np.zeros(3, np.int8))[0]] * 50
        actions = actor(env.observation_space).actions(tfpolicies.TensorDict.stack(seen), seed=0)
        self.assertEqual((distinct(actions[::2]), distinct(actions[1::2])), (FORCED, {(1, 0, 1)}))

    def test_a_2_after_masks_that_were_read_as_plain_is_refused(self):
        env = learners.ActionMaskWrapper(Masked(np.int8([[0, 1, 1], [0, 1, 2]])))
        self.assertEqual(env.reset()[0]["action_mask"].tolist(), [0, 1, 1])
        with self.assertRaisesRegex(ValueError, "action_mask: this mask has a 2.*two values"):
            env.step(np.zeros(3, np.int8))

    def test_each_part_of_an_action_has_its_own_form(self):
        action = spaces.Tuple([FLAGS, spaces.Dict(lights=FLAGS)])
        env = learners.ActionMaskWrapper(Masked([([1, 0, 1], {"lights": [1] * 6})], action))
        mask = env.reset()[0]["action_mask"]
        self.assertEqual((mask[0].tolist(), mask[1]["lights"].tolist()), ([1, 0, 1], [1] * 6))

    @suite.long
    def test_a_nested_action(self):
        action = spaces.Dict(grid=spaces.MultiBinary([2, 2]), tool=spaces.Discrete(3))
        mask = {"grid": np.int8([[1, 0], [1, 2]]), "tool": [0, 1, 2]}
        env = learners.ActionMaskWrapper(Masked([mask], action))
        self.assertIn(env.reset()[0], env.observation_space)
        policy = actor(env.observation_space, action)
        actions = learners.Collector(policy, env, seed=0).collect(100)["action"]
        self.assertEqual(distinct(actions["grid"]), {(1, 0, 1, 0), (1, 0, 1, 1)})
        self.assertEqual(distinct(actions["tool"]), {(1,), (2,)})

    @suite.long
    def test_a_policy_for_plain_flags_still_fits_the_wrapper(self):
        env = learners.ActionMaskWrapper(Masked([[0, 1, 1]]))
        policy = actor({**env.observation_space, "action_mask": FLAGS}, normalize=True)
        learner = learners.PPO(policy, env, critic=values.StateValue(env.observation_space))
        self.assertEqual(distinct(learner.collect(100)["action"]), PLAIN)
        # So do SAC's checkpoints, although its critics observe the mask.
        plain = learners.SAC(policy, env)
        wide = learners.SAC(actor(env.observation_space, normalize=True), env)
        shapes = [[each.shape for each in sac.critics[0].weights] for sac in (plain, wide)]
        self.assertEqual(*shapes)


class GymnasiumToolsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("taxi", lambda: gymnasium.make(max(n for n in gymnasium.registry if "Taxi-" in n))),
        ("reused_buffers", lambda: Masked(np.int8([[0, 1, 2], [2, 2, 2], [2, 1, 0]]))),
        ("tuple", lambda: Masked([(None, [1, 2, 0])], spaces.Tuple([spaces.Box(-1, 1), FLAGS]))),
    )
    def test_check_env(self, make):
        env = learners.ActionMaskWrapper(make())
        check_env(env, skip_render_check=True)
        self.assertIn(env.reset()[0], env.observation_space)

    def test_a_bare_reset_is_named(self):
        inner = Masked([[1, 1, 1]])
        inner.reset = lambda **options: np.zeros(1)
        with self.assertRaisesRegex(ValueError, "env.reset: expected"):
            learners.ActionMaskWrapper(inner).reset()


class StoredShapesTest(absltest.TestCase):
    def test_a_flag_mask_that_is_a_feature_gains_no_statistics(self):
        env = learners.ActionMaskWrapper(testing.CountingEnv(action_space=spaces.MultiBinary(3)))
        two_valued = {**env.observation_space, "action_mask": spaces.MultiBinary(3)}
        shapes = [
            [w.shape for w in values.StateValue(space, mask_key=None, normalize=True).weights]
            for space in (env.observation_space, two_valued)
        ]
        self.assertEqual(*shapes)


if __name__ == "__main__":
    absltest.main()
