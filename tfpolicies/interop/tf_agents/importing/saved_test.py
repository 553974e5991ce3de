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


def add_text(function, path):
    node = function.node_def.add(name="path", op="Const")
    node.attr["dtype"].type = node.attr["value"].tensor.dtype = 7  # A string.
    node.attr["value"].tensor.string_val.append(os.fsencode(path))
    return "path:output:0"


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

    def edit_activations(self, directory, change):
        def edit(graph):
            for function in graph.graph_def.library.function:
                for node in [each for each in function.node_def if each.op == "Relu"][:1]:
                    change(node, function)

        self.edit_graph(directory, edit)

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

    def test_an_exploring_dqn_keeps_its_mask(self):
        policy = tf_agents.load(self.unpacked("masked_dqn"))
        self.assertIsInstance(policy, tfpolicies.QPolicy)
        self.assertEqual(policy.mask_paths, {("legal",): ()})
        seen = {key: self.recorded[f"0/observation/{key}"] for key in policy.observation_spec}
        actions = policy.actions(seen, deterministic=True)
        np.testing.assert_array_equal(actions, self.recorded["action"])

    def test_the_old_clients_get_their_recorded_reply(self):
        policy = tf_agents.load(self.unpacked("greedy_sac"))
        tfpolicies.export(policy, self.folder / "new", tf_agents_signatures=True)
        actions = self.recorded.pop("action")
        inputs = {name: rows.tolist() for name, rows in self.recorded.items()}
        inputs |= {f"0/{name}": [1] * len(actions) for name in ("step_type", "reward", "discount")}
        with StandInServer(self.folder / "new") as server:
            body = json.dumps({"signature_name": "action", "inputs": inputs}).encode()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"{server.rest_url}/v1/models/policy:predict", body) as reply:
                np.testing.assert_allclose(json.load(reply)["outputs"], actions, atol=1e-5)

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
                function.node_def.add(
                    name="write", op="WriteFile", input=[add_text(function, marker)] * 2
                )
                for node in others:
                    node.input.append("^write")

        self.edit_graph(directory, add_a_write)
        tf_agents.load(directory)
        self.assertFalse(marker.exists())

    @parameterized.parameters("DebugIdentity", "ImmutableConst", "ReadFile")
    def test_an_action_that_needs_a_file_is_refused(self, kind):
        directory, marker = self.unpacked("masked_dqn"), self.folder / "touched"

        def change(node, function):
            if kind == "DebugIdentity":  # It has no state, and writes its input to that URL.
                node.attr["debug_urls"].list.s.append(os.fsencode(f"file://{marker}"))
                node.attr["tensor_name"].s = b"x:0"
            elif kind == "ImmutableConst":  # It has no state, and reads that file.
                node.attr["memory_region_name"].s = os.fsencode(marker)
                node.ClearField("input")
            else:
                node.input[0] = add_text(function, marker)
            node.op = kind

        self.edit_activations(directory, change)
        self.assertRaisesRegex(ValueError, f"needs the operation {kind}", tf_agents.load, directory)
        self.assertFalse(marker.exists())

    def test_a_huge_directory_is_refused_at_once(self):
        directory = self.unpacked("masked_dqn")

        def add_huge(_, function):
            node = function.node_def.add(name="huge", op="Const")
            node.attr["dtype"].type = node.attr["value"].tensor.dtype = 1  # float32.
            node.attr["value"].tensor.tensor_shape.dim.add(size=2**40)

        def set_batch_size(graph):
            graph.signature_def["action"].inputs["0/step_type"].tensor_shape.dim[0].size = 2**40

        self.edit_activations(directory, add_huge)
        self.assertRaisesRegex(ValueError, "Const gives more than", tf_agents.load, directory)
        self.edit_graph(directory, set_batch_size)
        self.assertRaisesRegex(ValueError, "numbers as inputs", tf_agents.load, directory)
        specs = directory / "policy_specs.pbtxt"
        specs.write_text(specs.read_text().replace("size: 4", f"size: {2**40}"))
        self.assertRaisesRegex(ValueError, "specs of at most", tf_agents.load, directory)
        os.truncate(directory / "saved_model.pb", 2**28 + 1)
        self.assertRaisesRegex(ValueError, "pb: .* at most 256 MiB", tf_agents.load, directory)

    def run_command(self, name):
        """Without TF-Agents. Returns what it printed, and the export's signatures."""
        directory = self.unpacked(name)
        script = (
            "import sys; sys.modules.update(tf_agents=None, gin=None, gym=None);"
            "from tfpolicies.cli import main; sys.exit(main.main())"
        )
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TF_USE_LEGACY_KERAS": "0"}
        words = [sys.executable, "-c", script, "import-tf-agents", directory, self.folder / "new"]
        done = subprocess.run(words, env=env, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        graph = (self.folder / "new/export/1/saved_model.pb").read_bytes()
        return done.stdout, saved_model_pb2.SavedModel.FromString(graph).meta_graphs[
            0
        ].signature_def

    @suite.long
    def test_the_command_says_why_it_leaves_the_old_signatures_out(self):
        printed, signatures = self.run_command("masked_dqn")
        self.assertRegex(printed, "does not answer the old clients.* explores")
        self.assertNotIn("action", signatures)

    @suite.long
    def test_the_command_needs_only_tensorflow(self):
        self.assertIn("action", self.run_command("greedy_sac")[1])
        with tfpolicies.serving.load_export(self.folder / "new" / "export") as export:
            actions = export.actions(self.recorded["0/observation"], deterministic=True)
        np.testing.assert_allclose(actions, self.recorded["action"], atol=1e-5)


if __name__ == "__main__":
    absltest.main()
