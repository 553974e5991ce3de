import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from unittest import mock

import h5py
import numpy as np
from absl.testing import absltest, parameterized

from tfpolicies.runs import archive
from tfpolicies.runs.directory import Run


def write_checkpoint(path, weight):
    with zipfile.ZipFile(path, "w") as file:
        variables = {"policy": [archive.write_array(file, np.float32([weight]))]}
        file.writestr(archive.INDEX, json.dumps({"format_version": 3, "variables": variables}))


def write_policy(path, weight=0):
    with h5py.File(weights := io.BytesIO(), "w") as store:
        store["layers/dense/vars/0"] = np.float32([weight])
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("model.weights.h5", weights.getvalue())


class RunTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.run_ = Run(self.enter_context(tempfile.TemporaryDirectory()))

    def test_one_holder_at_a_time_who_may_enter_again(self):
        with self.run_.held():
            with self.run_.held():
                pass
            with self.assertRaisesRegex(FileExistsError, "in use"), Run(self.run_).held():
                pass
        with Run(self.run_).held():
            pass
        self.assertEmpty(os.listdir(self.run_))

    def test_a_damaged_file_is_named_and_hides_no_good_one(self):
        write_policy(self.run_.policy)
        for path in (self.run_.checkpoint, self.run_.best):
            path.write_bytes(b"PK")
        self.assertEqual(self.run_.latest_policy(), self.run_.policy)
        self.assertRaisesRegex(FileExistsError, "best.keras is", self.run_.best_score, "x", 0)

    def test_a_best_policy_with_no_score_was_chosen_by_its_return(self):
        write_policy(self.run_.best)
        self.assertEqual(self.run_.best_score("eval_return", 7), 7)
        self.assertRaises(FileExistsError, self.run_.best_score, "eval_score", 7)

    def test_a_killed_run_frees_the_directory_though_its_fork_lives_and_none_needs_tensorflow(self):
        program = """
            import os, sys
            from tfpolicies.runs import directory, loop
            with directory.Run(sys.argv[1]).held():
                if not os.fork():
                    print("tensorflow" in sys.modules, flush=True)
                    sys.stdin.read()
                os._exit(9)
        """
        with subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(program), self.run_], text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        ) as process:  # fmt: skip
            self.assertEqual((process.stdout.readline(), process.wait()), ("False\n", 9))
            with self.run_.held():
                pass

    @parameterized.parameters("best.keras", "policy.keras", "export")
    def test_what_was_trained_is_not_replaced_from_the_start(self, name):
        self.run_.config.touch()
        self.run_.require_nothing_to_lose()
        (self.run_.path / name).touch()
        with self.assertRaisesRegex(FileExistsError, f"would replace its trained {name}"):
            self.run_.require_nothing_to_lose()

    def test_only_a_known_checkpoint_or_its_copy_is_replaced(self):
        write_checkpoint(self.run_.checkpoint, 1)
        write_checkpoint(copy := self.run_.path / "copy.zip", 1)
        self.run_.require_nothing_to_lose({archive.fingerprint(copy)})
        write_checkpoint(self.run_.checkpoint, 2)
        with self.assertRaisesRegex(FileExistsError, "does not go on from"):
            self.run_.require_nothing_to_lose({archive.fingerprint(copy)})

    def test_a_log_that_no_checkpoint_holds_is_moved_aside(self):
        for text in ("steps\n1\n", "steps\n2\n"):
            self.run_.table.write_text(text)
            (self.run_.path / ".partial-1").mkdir()
            self.run_.tidy()
        kept = {path.name: path.read_text() for path in self.run_.path.iterdir()}
        self.assertEqual(kept, {"metrics.1.csv": "steps\n1\n", "metrics.2.csv": "steps\n2\n"})

    @parameterized.product(weight=(1, 2), newer=("checkpoint", "policy"))
    def test_the_weights_choose_the_policy_and_the_times_do_not(self, weight, newer):
        write_policy(self.run_.policy, 1)
        write_checkpoint(self.run_.checkpoint, weight)
        os.utime(getattr(self.run_, newer), (2e9, 2e9))
        expected = self.run_.policy if weight == 1 else self.run_.checkpoint
        self.assertEqual(self.run_.latest_policy(), expected)

    def test_the_best_policy_carries_its_score(self):
        write_policy(self.run_.best)
        self.assertEqual(self.run_.best_score("eval_return", 3), 3)
        self.run_.replace_best(write_policy, "eval_return", 7.5)
        self.assertEqual(self.run_.best_score("eval_return", 3), 7.5)
        self.assertEqual(self.run_.latest_policy(), self.run_.best)
        with self.assertRaisesRegex(FileExistsError, "chosen by eval_return"):
            self.run_.best_score("eval_score", 3)

    def test_too_little_memory_is_not_called_damage(self):
        write_checkpoint(self.run_.checkpoint, 1)
        with mock.patch.object(np.lib.format, "read_array", side_effect=MemoryError):
            self.assertRaises(MemoryError, archive.policy_weights, self.run_.checkpoint)
            data = self.run_.checkpoint.read_bytes()
            pathlib.Path(self.run_.checkpoint).write_bytes(data.replace(b"(1,)", b"(9,)"))
            with self.assertRaisesRegex(ValueError, "damaged"):
                archive.policy_weights(self.run_.checkpoint)


if __name__ == "__main__":
    absltest.main()
