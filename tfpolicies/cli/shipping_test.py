"""From a Stable-Baselines3 file to every format, through the commands."""

import contextlib
import io
import json
import pathlib
import sys
import tempfile
from unittest import mock

import numpy as np
import onnxruntime
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter
from gymnasium import spaces
from numpy.testing import assert_allclose

import tfpolicies
from tfpolicies import heads, networks, serving
from tfpolicies.cli import main
from tools import suite

_DATA = pathlib.Path(__file__).absolute().parent.parent / "interop" / "testdata" / "sb3"


def _run(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        status = main.main(list(map(str, words)))
    return status, out.getvalue()


class ShippingTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.folder = pathlib.Path(cls.enter_context(tempfile.TemporaryDirectory()))
        cls.agent, cls.recorded = cls.folder / "agent", dict(np.load(_DATA / "ppo.npz"))
        normalizer = "--normalizer", _DATA / "ppo.pkl"
        cls.imported = _run("import-sb3", _DATA / "ppo.zip", cls.agent, *normalizer)
        cls.observations = cls.recorded["observation"].astype(np.float32)

    def test_the_export_acts_as_recorded(self):
        self.assertEqual(self.imported[0], 0)
        self.assertRegex(self.imported[1], "(?s)normalised.*Gaussian.*serve .*agent/export")
        with serving.load_export(self.agent / "export") as export:
            actions = export.actions(self.recorded["observation"], deterministic=True)
        assert_allclose(actions, self.recorded["greedy"], atol=1e-5)

    @suite.long
    def test_onnx(self):
        self.assertEqual(_run("export", self.agent, self.folder / "p.onnx", "--format=onnx")[0], 0)
        session = onnxruntime.InferenceSession(self.folder / "p.onnx")
        (actions,) = session.run(["action"], {"observation": self.observations})
        assert_allclose(actions, self.recorded["greedy"], atol=1e-5)

    @suite.long
    def test_int8(self):
        np.save(self.folder / "seen.npy", self.observations)
        flags = "--format=litert", "--batch-size=8", "--quantize", self.folder / "seen.npy"
        status, said = _run("export", self.agent, self.folder / "p.tflite", *flags)
        self.assertEqual(status, 0, said)
        run = Interpreter(str(self.folder / "p.tflite")).get_signature_runner()
        gaps = np.abs(run(observation=self.observations)["action"] - self.recorded["greedy"])
        self.assertIn(f"action moved by {gaps.mean():.2g} on average", said)

    @suite.long
    def test_calibration_arrays_go_by_key(self):
        space = spaces.Dict(arm=spaces.Dict(angle=spaces.Box(0, 1, (2,))), room=spaces.Discrete(2))
        policy = tfpolicies.ActorPolicy(space, spaces.Discrete(3), networks.MLP((4,)))
        tfpolicies.save(policy, self.folder / "nested.keras")
        words = "export", self.folder / "nested.keras", self.folder / "n.tflite", "--format=litert"
        np.savez(self.folder / "a.npz", room=[0, 1])
        self.assertIn("['arm/angle', 'room']", _run(*words, "--quantize", self.folder / "a.npz")[1])
        np.savez(self.folder / "a.npz", room=[0, 1], **{"arm/angle": np.eye(2)})
        self.assertIn("of the choices", _run(*words, "--quantize", self.folder / "a.npz")[1])

    @parameterized.parameters(
        ("out.onnx --format=onnx --keep=2", "--keep is only for --format saved_model"),
        ("out --quantize=a.npy", "--quantize is only for --format litert"),
        ("out.onnx --format=litert", "named like a file of --format onnx"),
        ("out.tflite", "named like a file of --format litert"),
        ("agent/policy.keras --format=onnx", "is the policy itself"),
        (f"out --format=litert --quantize={__file__}", "not a whole .npy"),
    )
    def test_mistakes_are_named(self, line, message):
        out, *flags = line.split(maxsplit=2)
        status, said = _run("export", self.agent, self.folder / out, *flags)
        self.assertEqual(status, 1)
        self.assertIn(message, said)
        self.assertEmpty(list(self.folder.glob("out*")))

    def test_a_missing_extra_gets_its_line(self):
        with mock.patch.dict(sys.modules, tf2onnx=None):
            status, said = _run("export", self.agent, self.folder / "none.onnx", "--format=onnx")
        self.assertEqual(status, 1)
        self.assertIn("pip install '.[onnx]'", said)

    def test_an_import_overwrites_nothing_and_leaves_no_half(self):
        self.assertIn("is in use", _run("import-sb3", _DATA / "sac.zip", self.agent)[1])
        self.assertIn(
            "is Wide", _run("import-sb3", _DATA / "own_extractor.zip", self.folder / "a")[1]
        )
        self.assertFalse((self.folder / "a").exists())
        with mock.patch.object(tfpolicies, "export", side_effect=OSError("full")):
            self.assertEqual(_run("import-sb3", _DATA / "sac.zip", self.folder / "b")[0], 1)
        self.assertEmpty(list((self.folder / "b").iterdir()))

    def test_an_import_needs_its_normalizer_or_a_waiver(self):
        words = "import-sb3", _DATA / "ppo.zip", self.folder / "bare"
        status, said = _run(*words)
        self.assertEqual((status, words[2].exists()), (1, False))
        self.assertIn("--normalizer none", said)
        with mock.patch.object(tfpolicies, "export"):
            self.assertEqual(_run(*words, "--normalizer=none")[0], 0)

    def test_a_policy_that_sac_refuses_trains_on_with_ppo(self):
        observed = spaces.Box(np.float32([-1, -1, -8]), np.float32([1, 1, 8]))
        head = heads.Gaussian(scale="global", squash=False)
        policy = tfpolicies.ActorPolicy(observed, spaces.Box(-2, 2, (1,)), networks.MLP((4,)), head)
        tfpolicies.save(policy, self.folder / "clipped.keras")
        with mock.patch.object(tfpolicies.learners.PPO, "learn", side_effect=KeyboardInterrupt):
            _run("train", "--env=Pendulum-v1", "--init", self.folder / "clipped.keras",
                 "--out", self.folder / "run")  # fmt: skip
        self.assertEqual(json.loads((self.folder / "run" / "run.json").read_text())["algo"], "ppo")


if __name__ == "__main__":
    absltest.main()
