"""Runs every example and Python block of the manual, and checks its links, commands and tables."""

import gc
import multiprocessing
import os
import pathlib
import re
import runpy
import shlex
import sys
import tempfile
from unittest import mock

from absl.testing import absltest, parameterized

from tfpolicies.cli import main
from tools import suite

ROOT = pathlib.Path(__file__).absolute().parent.parent
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
# Imported once, in the process from which each page's own is forked.
PRELOADED = ["gymnasium", "keras", "tensorflow", "tensorflow_probability.python.distributions"]
if not suite.IS_LONG:  # The long suite also shows that each page imports what it needs.
    PRELOADED += ["tfpolicies.learners.sac", "tfpolicies.testing.contract"]
# Each example's arguments for a short run, and what that prints.
EXAMPLES = {
    "closed_loop.py": (["--rounds=1", "--visitors=2000"], "published"),
    "dispatch.py": (["--steps=1", "--checks=100"], '"action/job"'),
    "leave_tf_agents.py": (["--steps=40", "--episodes=1"], "after the move"),
    "remote_episode.py": ([], "same"),
    "safety_clamp.py": ([], "the contract holds"),
    "td3.py": (["--steps=600"], "mean return"),
    "tf_agents_ppo_masked.py": (["--steps=100"], "illegal"),
    "tf_agents_sac_flow.py": (["--steps=5", "--episodes=1"], "episodes"),
    "two_goals.py": (["--steps=2"], "%"),
}


# Other tests of the short suite train what these do.
LONG_EXAMPLES = {
    *("closed_loop.py", "dispatch.py", "remote_episode.py", "safety_clamp.py", "td3.py"),
    *("leave_tf_agents.py", "tf_agents_ppo_masked.py", "tf_agents_sac_flow.py"),
}
# What TensorFlow says of the machine when it starts its devices, and XLA.
OF_TENSORFLOW = (
    r"(cpu_feature_guard|cuda_\w+|device_compiler|port|service)\.(cc|h):|InitializeLog"
    r"|^To enable the following instructions|Source Location Trace|^$"
    r"|Creating run-handler pool"  # Only since a page runs in a fork.
)
MOST_STEPS = 64  # For each `learn` of a page, in the short suite.


def blocks(page, language):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def shorten(caps_learning):
    """Leaves the contract's runtimes, and the real lengths of runs, to the long suite."""
    from tfpolicies import learners
    from tfpolicies.testing import contract

    choose, learn = contract._choose, learners.Learner.learn
    contract._choose = lambda only, skip: choose(only, [*skip, *suite.RUNTIMES])
    if caps_learning:
        learners.Learner.learn = lambda self, steps, **options: learn(
            self, min(steps, MOST_STEPS), **options
        )


def run_script(folder, arguments, is_page):
    """As `python page.py ... > out.txt 2> err.txt` in the folder."""
    os.chdir(folder)
    for number, name in enumerate(("out.txt", "err.txt"), 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), number)
    gc.freeze()  # Else each collection would walk all that was imported.
    sys.argv, sys.path[:0] = ["page.py", *arguments], [folder, str(ROOT)]
    if not suite.IS_LONG:
        shorten(caps_learning=is_page)
    runpy.run_path("page.py", run_name="__main__")


class ManualTest(parameterized.TestCase):
    def run_python(self, code, *arguments, is_page=False):
        """What the code prints to stdout, and to stderr."""
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        (folder / "page.py").write_text(code, "utf-8")
        uses_keras_2 = "tf_agents" in code  # That must be settled before TensorFlow is imported.
        context = multiprocessing.get_context("spawn" if uses_keras_2 else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        process = context.Process(target=run_script, args=(str(folder), arguments, is_page))
        with mock.patch.dict(os.environ, TF_USE_LEGACY_KERAS=str(int(uses_keras_2))):
            process.start()
        process.join()
        out, err = ((folder / name).read_text("utf-8") for name in ("out.txt", "err.txt"))
        self.assertEqual(process.exitcode, 0, err[-3000:])
        return out, err

    def test_the_readme_runs_and_prints_nothing_of_ours_or_of_the_converter(self):
        _, err = self.run_python("\n".join(blocks("README.md", "python")), is_page=True)
        self.assertEmpty([line for line in err.splitlines() if not re.search(OF_TENSORFLOW, line)])

    @parameterized.parameters(
        page for page in PAGES if blocks(page, "python") and page != "README.md"
    )
    def test_python_blocks_run(self, page):
        self.run_python("\n".join(blocks(page, "python")), is_page=True)

    @parameterized.parameters(sorted(path.name for path in ROOT.glob("examples/*.py")))
    def test_example_runs(self, name):
        arguments, printed = EXAMPLES[name]
        if name in LONG_EXAMPLES and not suite.IS_LONG:
            self.skipTest("make test-long runs this")
        code = (ROOT / "examples" / name).read_text("utf-8")
        self.assertIn(printed, self.run_python(code, *arguments)[0].lower())

    @parameterized.parameters(PAGES)
    def test_links_and_commands_exist(self, page):
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text("utf-8")):
            self.assertTrue(((ROOT / page).parent / link).exists(), link)
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            if line.startswith("tfpolicies "):
                main.parse(shlex.split(line.removesuffix("&"), comments=True)[1:])

    def test_every_table_has_rows(self):
        for page in PAGES:
            self.assertNotRegex((ROOT / page).read_text("utf-8"), r"---\|\n(?!\|)", page)


if __name__ == "__main__":
    absltest.main()
