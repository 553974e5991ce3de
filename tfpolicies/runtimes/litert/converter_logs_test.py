"""In a process of its own, whose stderr is read whole. The README's test has the real converter."""

import os
import subprocess
import sys

from absl.testing import absltest, parameterized

_REPORT = "W0000 00:00:1.5  77 tf_tfl_flatbuffer_helpers.cc:364] Ignored output_format.\n"
_ERROR = "E0000 00:00:1.5  77 flatbuffer_export.cc:12] It failed.\n"
_PROGRAM = f"""
import os, sys, threading
from tfpolicies.runtimes.litert import converter_logs

say = lambda text: os.write(2, text.encode())
say("before\\n")
with converter_logs.filtered():
    say({_REPORT!r})
    thread = threading.Thread(target=say, args=["thread\\n"])
    thread.start()
    thread.join()
    say({_ERROR!r})
    exec(sys.argv[1])
say("after\\n")
"""
_PASSED = f"before\nthread\n{_ERROR}"


def _stderr(ending, **variables):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    command = [sys.executable, "-c", _PROGRAM, ending]
    return subprocess.run(command, env=env, capture_output=True, text=True).stderr


class FilterTest(parameterized.TestCase):
    @parameterized.parameters(("", "after\n"), ("os._exit(1)", ""), ("sys.exit('no')", "no\n"))
    def test_all_but_the_reports_get_through_however_the_block_ends(self, ending, rest):
        self.assertEqual(_stderr(ending), _PASSED + rest)

    def test_without_grep_nothing_is_lost(self):
        self.assertEqual(_stderr("", PATH="").replace(_REPORT, ""), _PASSED + "after\n")


if __name__ == "__main__":
    absltest.main()
