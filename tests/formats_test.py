"""What a release stored opens in every later one. The samples are never rewritten."""

import json
import pathlib
import pickle
import tempfile

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tfpolicies
from tests import samples
from tfpolicies import serving
from tfpolicies.cli import recipe
from tfpolicies.learners.checkpoint import load_policy

TESTDATA = pathlib.Path(__file__).absolute().parent / "testdata"
RELEASES = ("release-0.1",)


class FormatsTest(parameterized.TestCase):
    def assert_recorded(self, values, release, name):
        recorded = json.loads((TESTDATA / release / "recorded.json").read_text())
        np.testing.assert_allclose(values, recorded[name], rtol=1e-5, atol=1e-5)

    @parameterized.product(release=RELEASES, name=("mixed", "latent", "uniform", "constant"))
    def test_policy(self, release, name):
        policy = tfpolicies.load(TESTDATA / release / f"{name}.keras")
        self.assert_recorded(samples.outputs(policy), release, name)

    @parameterized.product(release=RELEASES, name=("SAC", "PPO", "TRPO"))
    def test_checkpoint(self, release, name):
        learner = samples.learner(name).restore(TESTDATA / release / f"{name}.zip")
        self.assert_recorded(samples.outputs(learner.policy), release, name)
        self.assertEqual(learner.learn(4).steps, 12)
        policy = load_policy(TESTDATA / release / f"{name}.zip", learner.policy)
        self.assert_recorded(samples.outputs(policy), release, name)

    @parameterized.parameters(RELEASES)
    def test_pool_export_and_run(self, release):
        pool = tfpolicies.ReplayPool.load(TESTDATA / release / "pool")
        self.assert_recorded(pool.last_n_batch(8)["reward"], release, "pool")
        with serving.load_export(TESTDATA / release / "export") as exported:
            self.assert_recorded(samples.outputs(exported), release, "SAC")
            with self.assertRaisesRegex(ValueError, "no probabilities: it is too old"):
                exported.probabilities(np.zeros(1))
        self.assertEqual(recipe.Recipe.read(TESTDATA / release).build().settings.gamma, 0.98)

    @parameterized.parameters("one_preprocessor.keras", "preprocessors.keras", "critic.pickle")
    def test_weights_that_are_stored_under_a_constructor_s_arguments(self, name):
        path = TESTDATA / "release-0.1-more" / name
        model = (
            tfpolicies.load(path) if path.suffix == ".keras" else pickle.loads(path.read_bytes())
        )
        weights = np.concatenate([np.ravel(each) for each in model.get_weights()])
        np.testing.assert_array_equal(weights, np.arange(len(weights)))  # As they were saved.

    def test_shared_frames_and_priorities(self):
        pool = tfpolicies.ReplayPool.load(TESTDATA / "pool-2" / "pictures")
        np.testing.assert_array_equal(pool.last_n_batch(4)["stack"], samples.stacks()[2:])
        self.assertEqual(pool.random_batch(9, prioritized=True)["row_id"].tolist(), [4] * 9)

    def test_an_incremental_checkpoint(self):
        recorded = json.loads((TESTDATA / "pool-2" / "incremental.json").read_text())
        learner = samples.learner("SAC").restore(TESTDATA / "pool-2" / "incremental.zip")
        np.testing.assert_allclose(samples.outputs(learner.policy), recorded["policy"], atol=1e-5)
        self.assertEqual(learner.pool.last_n_batch(4)["reward"].tolist(), recorded["pool"])

    def test_a_pickled_pool(self):
        pool = pickle.loads((TESTDATA / "release-0.1-more" / "pool.pickle").read_bytes())
        self.assertEqual(pool.last_n_batch(4)["reward"].tolist(), [1, 2, 3])

    def test_export_signatures_are_pinned(self):
        lines = []
        for name in ("latent", "constant"):
            folder = self.enter_context(tempfile.TemporaryDirectory())
            path = tfpolicies.export(
                tfpolicies.load(TESTDATA / RELEASES[0] / f"{name}.keras"), folder
            )
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                signatures = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def
            for key in ("serving_default", "sample", "log_prob"):
                for side in ("inputs", "outputs"):
                    for tensor, info in getattr(signatures[key], side).items():
                        shape = [dim.size for dim in info.tensor_shape.dim]
                        lines.append(
                            f"{name} {key} {side} {tensor} {tf.as_dtype(info.dtype).name} {shape}"
                        )
        self.assertEqual(sorted(lines), (TESTDATA / "signatures.txt").read_text().splitlines())


if __name__ == "__main__":
    absltest.main()
