"""Runs one test file for Bazel, and fails if it ran no tests.

Run directly, a test would have its own directory on `sys.path` before Python 3.11, where a
module such as `interop/tf_agents.py` hides the package of that name.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    path = os.path.abspath(os.environ["TEST_FILE"])
    runpy.run_path(path, run_name="__main__")
    # absltest.main() never returns.
    sys.exit(f"{path} ran no tests: it must end by calling absltest.main().")
