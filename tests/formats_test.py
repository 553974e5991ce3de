"""What a release stored opens in every later one. The samples are never rewritten."""

import contextlib
import json
import pathlib
import pickle
import tempfile
import zipfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tfpolicies
from tests import samples
from tfpolicies import serving
from tfpolicies.cli import planning
from tfpolicies.cli.run_files import score_json
from tfpolicies.learners.checkpoint import load_policy
from tfpolicies.runs.directory import Run
from tools import suite

TESTDATA = pathlib.Path(__file__).absolute().parent / "testdata"
RELEASES = FIRST, SECOND, THIRD = "release-0.1", "release-0.2", "release-0.3"
LARGE_POOLS = "pool-2", SECOND, THIRD


def since(release, *names):
    """Pairs of that release or a later one, and the name of one of its samples."""
    return [(each, name) for each in RELEASES[RELEASES.index(release) :] for name in names]


class FormatsTest(parameterized.TestCase):
    def assert_recorded(self, values, release, name):
        recorded = json.loads((TESTDATA / release / "recorded.json").read_text())
        np.testing.assert_allclose(values, recorded[name], rtol=1e-5, atol=1e-5)

    @parameterized.parameters(
        *since(FIRST, "mixed", "latent", "uniform", "constant"),
        *since(SECOND, "dependent", "exploring"),
        *since(THIRD, "chunked", "ranking", "imported"),
    )
    def test_policy(self, release, name):
        policy = tfpolicies.load(TESTDATA / release / f"{name}.keras")
        self.assert_recorded(samples.outputs(policy), release, name)

    @parameterized.parameters(
        *since(SECOND, "state_value", "action_value"),
        *since(THIRD, "shared_value", "embedded_value"),
    )
    def test_critic(self, folder, name):
        critic = tfpolicies.load(TESTDATA / folder / f"{name}.keras")
        self.assert_recorded(samples.values_of(critic), folder, name)

    def test_the_newest_samples_hold_every_class(self):
        configs = [
            zipfile.ZipFile(path).read("config.json").decode()
            for path in (TESTDATA / RELEASES[-1]).glob("*.keras")
        ]
        for name, kind in keras.saving.get_custom_objects().items():
            if name.startswith("tfpolicies>") and not kind.__module__.endswith("_test"):
                self.assertIn(f'"{name}"', "".join(configs), "Add it to tests/samples.py.")

    @parameterized.parameters(
        *since(FIRST, "SAC", "PPO", "TRPO"), *since(SECOND, "Cloning"), *since(THIRD, "embeddings")
    )
    def test_checkpoint(self, release, name):
        learner = samples.learner(name).restore(TESTDATA / release / f"{name}.zip")
        self.assert_recorded(samples.outputs(learner.policy), release, name)
        is_oldest = release == {"Cloning": SECOND, "embeddings": THIRD}.get(name, FIRST)
        if is_oldest or suite.IS_LONG:
            has_long_rounds = (release, name) == (THIRD, "SAC")
            self.assertEqual(learner.learn(4).steps, 64 if has_long_rounds else 12)
        policy = load_policy(TESTDATA / release / f"{name}.zip", learner.policy)
        self.assert_recorded(samples.outputs(policy), release, name)

    @parameterized.parameters(
        (FIRST, "it is too old", 0.98, 0), (SECOND, "", 0.99, 0), (THIRD, "", 0.98, 0.01)
    )
    def test_pool_export_and_run(self, release, cause, gamma, decay):
        pool = tfpolicies.ReplayPool.load(TESTDATA / release / "pool")
        self.assert_recorded(pool.last_n_batch(8)["reward"], release, "pool")
        with serving.load_export(TESTDATA / release / "export") as exported:
            self.assert_recorded(samples.outputs(exported), release, "SAC")
            with self.assertRaisesRegex(ValueError, f"no probabilities: {cause}"):
                exported.probabilities(np.zeros(1))
        closing = self.enter_context(contextlib.ExitStack())
        settings = planning.build({"options": {}}, Run(TESTDATA / release), closing)[1].settings
        self.assertEqual(
            (settings.gamma, settings.n_step, settings.weight_decay), (gamma, 1, decay)
        )

    @parameterized.parameters(("PPO", 2048), ("SAC", 3))
    def test_a_checkpoint_of_earlier_defaults_goes_on_as_it_did(self, name, steps):
        folder = "release-0.2-defaults"
        learner = samples.default_learner(name).restore(TESTDATA / folder / f"{name}.zip")
        learner.save(path := pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "x"))
        learner = samples.default_learner(name).restore(path)  # Also once it is saved anew.
        self.assert_recorded(samples.outputs(learner.learn(steps).policy), folder, name)

    @parameterized.parameters(SECOND, THIRD)
    def test_score(self, release):
        score = score_json.read(Run(TESTDATA / release))
        self.assertEqual([*dict(score).values()], [1, 8, 2, 1.5, 0.5, 3.5, 0.5])

    @parameterized.parameters("one_preprocessor.keras", "preprocessors.keras", "critic.pickle")
    def test_weights_that_are_stored_under_a_constructor_s_arguments(self, name):
        path = TESTDATA / "release-0.1-more" / name
        model = (
            tfpolicies.load(path) if path.suffix == ".keras" else pickle.loads(path.read_bytes())
        )
        weights = np.concatenate([np.ravel(each) for each in model.get_weights()])
        np.testing.assert_array_equal(weights, np.arange(len(weights)))  # As they were saved.

    @parameterized.parameters(*LARGE_POOLS)
    def test_shared_frames_and_priorities(self, folder):
        pool = tfpolicies.ReplayPool.load(TESTDATA / folder / "pictures")
        np.testing.assert_array_equal(pool.last_n_batch(4)["stack"], samples.stacks()[2:])
        self.assertEqual(pool.random_batch(9, prioritized=True)["row_id"].tolist(), [4] * 9)

    @parameterized.parameters(*LARGE_POOLS)
    def test_an_incremental_checkpoint(self, folder):
        recorded = json.loads((TESTDATA / folder / "incremental.json").read_text())
        learner = samples.learner("SAC").restore(TESTDATA / folder / "incremental.zip")
        np.testing.assert_allclose(samples.outputs(learner.policy), recorded["policy"], atol=1e-5)
        self.assertEqual(learner.pool.last_n_batch(4)["reward"].tolist(), recorded["pool"])

    def test_a_pickled_pool(self):
        pool = pickle.loads((TESTDATA / "release-0.1-more" / "pool.pickle").read_bytes())
        self.assertEqual(pool.last_n_batch(4)["reward"].tolist(), [1, 2, 3])

    def test_export_signatures_are_pinned(self):
        lines = []
        for name in ("latent", "constant"):
            folder = self.enter_context(tempfile.TemporaryDirectory())
            path = tfpolicies.export(tfpolicies.load(TESTDATA / FIRST / f"{name}.keras"), folder)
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
