"""Which learner and settings `train` chooses for a task."""

import pathlib
import tempfile

import gymnasium
import numpy as np
from absl import flags
from absl.testing import absltest, parameterized

from tfpolicies.cli import planning, recipe, train

_BITS, _HYBRID = "--env=tfpolicies.testing:BitFlipEnv", "--env=tfpolicies.testing:HybridEnv"


class Pictures(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 36, 36), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


gymnasium.register("Pictures-v0", Pictures)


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
        (["--algo=sac", "--set=hindsight=none"], "sac", None),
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

    def test_no_hindsight_where_a_wrapper_changes_the_rewards(self):
        with self.assertLogs(level="WARNING") as logs:
            plan = self.plan(_BITS, "--wrapper=ClipReward(-0.5, 0)")
        self.assertIn("Training without hindsight", "".join(logs.output))
        self.assertEqual(plan.algo, "ppo")

    def test_mixed_actions_get_sac_s_preset_on_request(self):
        self.assertEqual(self.plan(_HYBRID).algo, "ppo")
        learner = self.plan(_HYBRID, "--algo=sac", "--set=priority_exponent=0.6").build()
        self.assertEqual((learner.target_entropy, learner.settings.recency), (-0.5, 0))

    def test_pictures_get_incremental_checkpoints(self):
        words = "--env=Pendulum-v1", "--algo=sac"
        self.assertNotIn("incremental_checkpoints", self.plan(*words).options)
        plan = self.plan("--env=Pictures-v0", "--algo=sac")
        self.assertTrue(plan.options["incremental_checkpoints"])


if __name__ == "__main__":
    absltest.main()
