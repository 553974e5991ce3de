"""Runs the launcher as Bazel does, on files of its own, and counts the results as CI does."""

import os
import pathlib
import subprocess
import sys

from absl.testing import absltest, parameterized

from tools import count_results

_ROOT = pathlib.Path(__file__).absolute().parent.parent
_FILE = """
from absl.testing import absltest
from tools import suite

class ShortTest(absltest.TestCase):
    def test_short(self): pass

    @suite.long
    def test_long(self): pass

@suite.long
class LongTest(absltest.TestCase):
    def test_long(self): pass
"""


class LaunchTest(parameterized.TestCase):
    def passed(self, **variables):
        folder, names = self.create_tempdir(), ["a_test.py", "b_test.py", "c_test.py"]
        for name in names:
            folder.create_file(name, _FILE)
        report = pathlib.Path(folder, "test.xml")
        variables |= {
            "PYTHONPATH": os.pathsep.join([folder.full_path, str(_ROOT)]),
            "TEST_FILES": " ".join(names),
            "XML_OUTPUT_FILE": str(report),
        }
        outer = {name: value for name, value in os.environ.items() if "TEST" not in name}
        command = [sys.executable, _ROOT / "tools/launch.py"]
        subprocess.run(command, env=outer | variables, check=True, capture_output=True)
        output = {"name": "test.xml", "uri": report.as_uri()}
        result = {"testResult": {"status": "PASSED", "testActionOutput": [output]}}
        return count_results.count([result])[0]

    def test_long_tests_count_only_where_they_run(self):
        self.assertEqual((self.passed(), self.passed(TEST_LONG="1")), (3, 9))

    def test_shards_by_file_run_each_file_once(self):
        shards = dict(TEST_SHARD_BY_FILE="1", TEST_TOTAL_SHARDS="2", TEST_LONG="1")
        self.assertEqual([self.passed(**shards, TEST_SHARD_INDEX=index) for index in "01"], [6, 3])


if __name__ == "__main__":
    absltest.main()
