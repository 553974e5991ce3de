"""The example learner inherits what it claims to."""

import pathlib
import runpy
import signal
import tempfile

import numpy as np
from absl.testing import absltest

EXAMPLE = pathlib.Path(__file__).absolute().parent.parent / "examples" / "td3.py"


class TD3Test(absltest.TestCase):
    def test_ctrl_c_saves_and_the_resumed_run_is_exact(self):
        make_learner = runpy.run_path(str(EXAMPLE))["make_learner"]
        settings = dict(learning_starts=10, batch_size=8, xla=False)
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        learner = make_learner(0, **settings)
        iterate = learner.iterate

        def interrupted():
            if learner.steps == 20:
                signal.raise_signal(signal.SIGINT)
            return iterate()

        learner.iterate = interrupted
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, before)
        self.assertRaises(KeyboardInterrupt, learner.learn, 100, directory=folder)
        resumed = make_learner(1, **settings).restore(folder / "checkpoint.zip")
        self.assertEqual(resumed.steps, 22)
        learner.learn(20)
        resumed.learn(20, directory=folder)
        for ours, theirs in zip(*([x.policy, *x.critics, *x.targets] for x in (learner, resumed))):
            np.testing.assert_equal(ours.get_weights(), theirs.get_weights())
        self.assertIn("actor_loss", (folder / "metrics.csv").read_text())
        self.assertTrue((folder / "curve.png").is_file())


if __name__ == "__main__":
    absltest.main()
