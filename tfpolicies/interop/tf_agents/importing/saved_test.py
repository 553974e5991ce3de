"""`PolicySaver` directories of TF-Agents 0.10 under TensorFlow 2.6, with their recorded actions."""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
import urllib.request
import zipfile

import numpy as np
from absl.testing import absltest, parameterized
from tensorflow.core.protobuf import saved_model_pb2

import tfpolicies
from tfpolicies import heads
from tfpolicies.interop import tf_agents
from tfpolicies.testing.stand_in import StandInServer
from tools import suite

DATA = pathlib.Path(__file__).absolute().parents[2] / "testdata" / "tf_agents"


class LoadTest(parameterized.TestCase):
    def unpacked(self, name):
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        with zipfile.ZipFile(DATA / f"{name}.zip") as archive:
            archive.extractall(self.folder / "old")
        self.recorded = dict(np.load(self.folder / "old" / "recorded.npz"))
        return self.folder / "old"

    def edit_graph(self, directory, edit):
        saved = saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes())
        edit(saved.meta_graphs[0])
        (directory / "saved_model.pb").write_bytes(saved.SerializeToString())

    def test_a_greedy_sac_keeps_its_scale(self):
        directory = self.unpacked("greedy_sac")
        text = (directory / "policy_specs.pbtxt").read_bytes()
        (directory / "policy_specs.pbtxt").write_bytes(
            b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")
        )
        policy = tf_agents.load(directory.rename(self.folder / "run [1] é"))
        self.assertIsInstance(policy.head, heads.LogScaleGaussian)
        actions = policy.actions(self.recorded["0/observation"], deterministic=True)
        np.testing.assert_allclose(actions, self.recorded["action"], atol=1e-5)

    def test_a_masked_dqn_answers_its_old_clients(self):
        policy = tf_agents.load(self.unpacked("masked_dqn"))
        self.assertIsInstance(policy, tfpolicies.QPolicy)
        self.assertEqual(policy.mask_paths, {("legal",): ()})
        tfpolicies.export(policy, self.folder / "new", tf_agents_signatures=True)
        actions = self.recorded.pop("action").tolist()
        inputs = {name: rows.tolist() for name, rows in self.recorded.items()}
        inputs |= {f"0/{name}": [1] * len(actions) for name in ("step_type", "reward", "discount")}
        with StandInServer(self.folder / "new") as server:
            body = json.dumps({"signature_name": "action", "inputs": inputs}).encode()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"{server.rest_url}/v1/models/policy:predict", body) as reply:
                self.assertEqual(json.load(reply), {"outputs": actions})

    @parameterized.parameters("saved_model.pb", "policy_specs.pbtxt", "variables/variables.*")
    def test_a_damaged_or_missing_file_is_named(self, pattern):
        directory = self.unpacked("masked_dqn")
        name = pattern.partition("/")[0]
        for file in sorted(directory.glob(pattern)):
            file.write_bytes(file.read_bytes()[:100])
            self.assertRaisesRegex(ValueError, f"{name} is damaged", tf_agents.load, directory)
        file.unlink()
        self.assertRaisesRegex(FileNotFoundError, f"has no {name}", tf_agents.load, directory)

    def test_another_saved_model_is_refused(self):
        directory = self.unpacked("masked_dqn")
        self.edit_graph(
            directory, lambda graph: graph.signature_def["action"].inputs.pop("0/reward")
        )
        self.assertRaisesRegex(ValueError, "input_fn_and_spec", tf_agents.load, directory)
        self.edit_graph(directory, lambda graph: graph.signature_def.pop("action"))
        self.assertRaisesRegex(ValueError, "no signature 'action'", tf_agents.load, directory)

    def test_an_operation_with_a_side_effect_is_not_run(self):
        directory, marker = self.unpacked("masked_dqn"), self.folder / "written"

        def add_a_write(graph):
            for function in graph.graph_def.library.function:
                others = list(function.node_def)
                name = function.node_def.add(name="path", op="Const")
                name.attr["dtype"].type = name.attr["value"].tensor.dtype = 7  # A string.
                name.attr["value"].tensor.string_val.append(os.fsencode(marker))
                function.node_def.add(name="write", op="WriteFile", input=["path:output:0"] * 2)
                for node in others:
                    node.input.append("^write")

        self.edit_graph(directory, add_a_write)
        tf_agents.load(directory)
        self.assertFalse(marker.exists())

    @suite.long
    def test_the_command_needs_only_tensorflow(self):
        directory = self.unpacked("greedy_sac")
        script = (
            "import sys; sys.modules.update(tf_agents=None, gin=None, gym=None);"
            "from tfpolicies.cli import main; sys.exit(main.main())"
        )
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TF_USE_LEGACY_KERAS": "0"}
        words = [sys.executable, "-c", script, "import-tf-agents", directory, self.folder / "new"]
        done = subprocess.run(words, env=env, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        with tfpolicies.serving.load_export(self.folder / "new" / "export") as export:
            actions = export.actions(self.recorded["0/observation"], deterministic=True)
        np.testing.assert_allclose(actions, self.recorded["action"], atol=1e-5)


if __name__ == "__main__":
    absltest.main()
