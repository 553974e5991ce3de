"""Runs every Python block of the manual and every example, and checks its links and commands."""

import os
import pathlib
import re
import shlex
import subprocess
import sys
import tempfile

from absl import flags
from absl.testing import absltest, parameterized

from tfpolicies.cli import main

ROOT = pathlib.Path(__file__).absolute().parent.parent
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
# Each example's arguments for a short run, and what that prints.
EXAMPLES = {
    "closed_loop.py": (["--rounds=1", "--visitors=2000"], "published"),
    "dispatch.py": (["--steps=1", "--checks=100"], '"action/job"'),
    "remote_episode.py": ([], "same"),
    "safety_clamp.py": ([], "the contract holds"),
    "td3.py": (["--steps=600"], "mean return"),
    "tf_agents_ppo_masked.py": (["--steps=100"], "illegal"),
    "tf_agents_sac_flow.py": (["--steps=5", "--episodes=1"], "episodes"),
    "two_goals.py": (["--steps=2"], "%"),
}


def blocks(page, language):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


class ManualTest(parameterized.TestCase):
    def run_python(self, code, *arguments):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        pathlib.Path(folder, "page.py").write_text(code, "utf-8")
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        environment["TF_USE_LEGACY_KERAS"] = str(int("tf_agents" in code))
        result = subprocess.run(
            [sys.executable, "page.py", *arguments],
            cwd=folder, env=environment, capture_output=True, text=True, check=False,
        )  # fmt: skip
        self.assertEqual(result.returncode, 0, result.stderr[-3000:])
        return result.stdout

    @parameterized.parameters(page for page in PAGES if blocks(page, "python"))
    def test_python_blocks_run(self, page):
        self.run_python("\n".join(blocks(page, "python")))

    @parameterized.parameters(sorted(path.name for path in ROOT.glob("examples/*.py")))
    def test_example_runs(self, name):
        arguments, printed = EXAMPLES[name]
        code = (ROOT / "examples" / name).read_text("utf-8")
        self.assertIn(printed, self.run_python(code, *arguments).lower())

    @parameterized.parameters(PAGES)
    def test_links_and_commands_exist(self, page):
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text("utf-8")):
            self.assertTrue(((ROOT / page).parent / link).exists(), link)
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            if line.startswith("tfpolicies "):
                _, name, *words = shlex.split(line.removesuffix("&"), comments=True)
                command, options = main.module_of(name), flags.FlagValues()
                command.define_flags(options)
                main._parse(name, words, options, command.ARGUMENTS)


if __name__ == "__main__":
    absltest.main()
