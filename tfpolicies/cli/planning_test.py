"""Which learner and settings `train` chooses for a task."""

import pathlib
import tempfile

import gymnasium
import numpy as np
from absl import flags
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies.cli import planning, recipe, train
from tfpolicies.testing import BitFlipEnv

_BITS, _HYBRID = "--env=tfpolicies.testing:BitFlipEnv", "--env=tfpolicies.testing:HybridEnv"


class Pictures(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 36, 36), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class NeedsInfo(BitFlipEnv):
    def step(self, action):
        return self.reset()[0], -1.0, False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return info["crashed"]


class ManyActions(BitFlipEnv):
    def __init__(self):
        super().__init__()
        self.action_space = gymnasium.spaces.MultiDiscrete([9] * 4)


for kind in (Pictures, NeedsInfo, ManyActions):
    gymnasium.register(f"{kind.__name__}-v0", kind)


class PlanningTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.out = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def plan(self, *words):
        options = flags.FlagValues()
        train.define_flags(options)
        options(["train", f"--out={self.out}", *words])
        return planning.plan(options, self.out)

    @parameterized.parameters(
        ([], "sac", "future"),
        (["--set=hindsight=final"], "sac", "final"),
        (["--set=hindsight=none"], "sac", None),
        (["--algo=ppo"], "ppo", None),
        (["--set=epochs=2"], "ppo", None),
        (["--memory=gru"], "ppo", None),
        (["--memory=gru", "--algo=sac"], "sac", "future"),
    )
    def test_a_task_with_goals(self, words, algo, hindsight):
        self.plan(_BITS, *words).write(self.out)
        stored = recipe.Recipe.read(self.out)
        self.assertEqual((stored.algo, stored.options.get("hindsight")), (algo, hindsight))
        stored.learner_type().settings_type(**stored.settings())  # It knows them all.

    @parameterized.parameters(
        ([_BITS, "--wrapper=ClipReward(-0.5, 0)"], "differ from its compute_reward"),
        (["--env=NeedsInfo-v0"], "compute_terminated must give"),
        (["--env=ManyActions-v0"], "at most 4096"),
    )
    def test_no_hindsight_where_it_would_fail(self, words, cause):
        with self.assertLogs(level="WARNING") as logs:
            plan = self.plan(*words)
        self.assertRegex("".join(logs.output), f"Training without hindsight.*{cause}")
        self.assertEqual(plan.algo, "ppo")

    def test_mixed_actions_get_sac_s_preset_on_request(self):
        self.assertEqual(self.plan(_HYBRID).algo, "ppo")
        learner = self.plan(_HYBRID, "--algo=sac", "--set=priority_exponent=0.6").build()
        self.assertEqual((learner.target_entropy, learner.settings.recency), (-0.5, 0))
        self.assertEqual(list(learner.policy.parent_paths[("force",)]), [("tool",)])

    def test_a_short_run_of_a_tuned_task_keeps_its_learning_rate(self):
        words = "--env=Acrobot-v1", "--algo=ppo"
        self.assertTrue(self.plan(*words).options["decay"])
        self.assertFalse(self.plan(*words, "--steps=8000").options["decay"])
        self.assertTrue(self.plan(*words, "--steps=8000", "--num_envs=1").options["decay"])

    def test_a_first_policy_without_a_mask_gets_none(self):
        name = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
        env, path = gymnasium.make(name), self.out / "first.keras"
        policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space)
        tfpolicies.save(policy, path)
        learner = self.plan(f"--env={name}", f"--init={path}", "--num_envs=1").build()
        self.assertEqual(learner.policy.observation_spec, policy.observation_spec)

    def test_resuming_sac_with_more_environments_is_named(self):
        self.plan("--env=Pendulum-v1").write(self.out)
        with self.assertLogs("tfpolicies") as logs:
            self.plan("--num_envs=8")
        self.assertIn("how many updates each step gets", logs.output[0])

    def test_pictures_get_incremental_checkpoints(self):
        words = "--env=Pendulum-v1", "--algo=sac"
        self.assertNotIn("incremental_checkpoints", self.plan(*words).options)
        plan = self.plan("--env=Pictures-v0", "--algo=sac")
        self.assertTrue(plan.options["incremental_checkpoints"])


if __name__ == "__main__":
    absltest.main()
