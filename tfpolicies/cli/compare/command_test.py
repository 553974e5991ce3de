import contextlib
import io
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import strategies
from scipy import stats

from tfpolicies.cli import main
from tfpolicies.cli.command import UserError
from tfpolicies.cli.compare import report, results
from tfpolicies.cli.run_files import metrics_csv, score_json
from tfpolicies.runs.directory import Run

HEADER = "steps,seconds,episodes,return,eval_return,loss\r\n"


class Folder(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def write(self, name, seed=0, returns=(1, 2), evaluated=False, score=None, options=(), **keys):
        """A run with a row every 100 steps, of 200 planned. Without a seed, one made in Python."""
        directory = self.root / name
        directory.mkdir(parents=True)
        rows = [
            f"{100 * n},{60 * n},1,{value},{value + 10 if evaluated else ''},0.5\r\n"
            for n, value in enumerate(returns, 1)
        ]
        (directory / "metrics.csv").write_bytes((HEADER + "".join(rows)).encode())
        if seed is not None:
            data = {"env": "Toy-v0", "algo": "ppo", "head": None, "seed": seed, **keys}
            data["options"] = {"steps": 200, **dict(options)}
            (directory / "run.json").write_text(json.dumps(data))
        if score is not None:
            score_json.write(Run(directory), 200, {"return": [score], "length": [1]})
        return directory

    def sections(self, *paths):
        return results.by_environment(results.find(paths or [self.root]))

    def rows(self, *paths):
        (members,) = self.sections(*paths).values()
        return [re.split(" {2,}", line) for line in report.table(members).splitlines()[1:]]

    def sizes(self, *paths):
        return {row[0]: int(row[1]) for row in self.rows(*paths)}


class IntervalTest(absltest.TestCase):
    @hypothesis.settings(derandomize=True, deadline=None, max_examples=40, database=None)
    @hypothesis.given(strategies.integers(2, 500))
    @hypothesis.example(2)
    def test_matches_scipy(self, count):
        samples = np.random.default_rng(count).normal(3, 2, (count, 2))
        mean, margin = report.mean_and_margin(samples)
        low, high = stats.ttest_1samp(samples, 0).confidence_interval(0.95)
        np.testing.assert_allclose([mean - margin, mean + margin], [low, high], atol=1e-5)


class TableTest(Folder):
    def test_mean_and_interval_over_seeds(self):
        for seed, score in enumerate((100, 110, 120)):
            self.write(f"deep/{seed}", seed, score=score)
        expected = ["ppo", "3", "200", "2.0", "110.0", "85.2 to 134.8", "score.json"]
        self.assertEqual(self.rows(), [expected])

    @parameterized.parameters(
        (dict(score=7, evaluated=True), "7.000", "score.json"),
        (dict(score=7, evaluated=True, returns=(1, 2, 3)), "13.00", "last evaluation"),
        (dict(score=7, returns=(1, 2, 3)), "3.000", "training"),
        (dict(returns=(1, float("inf"))), "nan", "training"),
    )
    def test_the_score_s_source(self, run, score, source):
        self.write("a", **run)
        self.assertEqual(self.rows()[0][4:], [score, "-", source])

    def test_mixed_sources_are_counted(self):
        self.write("a", 0, score=4)
        self.write("b", 1)
        self.assertEqual(self.rows()[0][-1], "score.json (1), training (1)")

    def test_training_returns_are_weighted_by_episodes(self):
        text = HEADER + "900,1,5,-50\n960,2,3,10\n980,3,1,30\n1000,4,0,\n"
        (self.write("a") / "metrics.csv").write_text(text)
        self.assertEqual(self.rows()[0][4], "15.00")

    def test_unfinished_runs_stand_apart(self):
        self.write("a", 0, score=9)
        self.write("b", 1, returns=[1])
        self.write("c", 2, returns=[])
        with self.assertLogs("tfpolicies") as logs:
            self.assertEqual(self.sizes(), {"ppo": 1, "ppo (unfinished)": 1})
        self.assertIn("no rows", logs.output[0])

    def test_a_run_that_stopped_at_its_target_is_finished(self):
        common = dict(evaluated=True, options={"stop_at": 15})
        self.write("early", 0, returns=[5], **common)
        self.write("late", 1, returns=[1, 2], **common)
        self.write("killed", 2, returns=[1], **common)
        expected = [["ppo", "2", "100 to 200"], ["ppo (unfinished)", "1", "100"]]
        self.assertEqual([row[:3] for row in self.rows()], expected)

    @parameterized.parameters(
        ("{", "is damaged"),
        ('{"format_version": 3}', "Upgrade tfpolicies"),
        ('{"seed": 0}', "env is missing"),
        ('{"env": "Toy-v0", "algo": "ppo", "head": null}', "seed is missing"),
        (
            '{"env": "Toy-v0", "algo": "ppo", "head": null, "seed": 0, "options": {"steps": "x"}}',
            "steps: expected",
        ),
        ('{"env": "Toy-v0", "env": "Other-v0"}', "env twice"),
    )
    def test_refuses_a_bad_run_file(self, text, message):
        (self.write("a") / "run.json").write_text(text)
        with self.assertRaisesRegex(UserError, f"run.json.*{message}"):
            self.rows()


class GroupTest(Folder):
    def test_absent_is_null_false_or_empty_but_not_zero(self):
        self.write("a", 0)
        self.write("b", 1, options={"memory": None, "decay": False, "steps": "0.2k"})
        self.write("c", 2, algo="PPO", wrappers=[], env_args={}, init="")
        self.write("d", 0, options={"kl_cost": 0})
        self.write("e", 0, env_args={"slippery": False})
        expected = {"ppo": 3, "ppo kl_cost=0": 1, "ppo env_args.slippery=false": 1}
        self.assertEqual(self.sizes(), expected)

    def test_labels_show_only_what_differs(self):
        self.write("a", options={"gamma": 0.9, "hidden_sizes": [8, 8]})
        self.write("b", options={"gamma": 0.9, "hidden_sizes": [4]})
        self.write("c", algo="sac", head="beta", options={"tau": 0.1})
        expected = ["ppo hidden_sizes=8,8", "ppo hidden_sizes=4", "sac head=beta"]
        self.assertEqual(list(self.sizes()), expected)

    def test_a_run_counts_once(self):
        first = self.write("a")
        shutil.copytree(first, self.root / "copy")
        (self.root / "loop").symlink_to(self.root)
        with self.assertLogs("tfpolicies") as logs:
            self.assertEqual(self.sizes(first, first / "metrics.csv", self.root), {"ppo": 1})
        self.assertLen(logs.output, 1)
        self.assertIn("same settings and seed", logs.output[0])

    def test_runs_made_in_python_go_by_their_directories(self):
        paths = [self.write(name, seed=None) for name in ("a/run", "b/run", "mine")]
        self.assertEqual(list(self.sizes()), [f"{paths[0]}/", f"{paths[1]}/", "mine"])

    def test_environments_stand_apart(self):
        self.write("a")
        self.write("b", env="Other-v0")
        self.write("c", seed=None)
        self.assertEqual(list(self.sections()), ["Toy-v0", "Other-v0", "Unknown environment"])
        self.assertLen(report.draw(self.sections()).axes, 6)


class MetricsFileTest(Folder):
    def read(self, text):
        (self.root / "metrics.csv").write_bytes(text.encode())
        return metrics_csv.read(self.root / "metrics.csv")

    @parameterized.parameters(
        "steps,seconds,return,loss\r\n1000,1.5,,1\r\n2000,3,-1234.5,1\r\n3000,4,-1",
        "\ufeffSteps;Seconds;Return\r\n1.000;1,5;\r\n;;\r\n2.000;3;-1.234,5\r\n",
        'My run\n\nsteps, seconds, return\n"2,000",3,"-1,234.5"\n1.00E+03,1.5\n',
        "return\tsteps\tseconds\r\t1000\t1.5\r-1234.5\t2000\t3\r",
    )
    def test_reads(self, text):
        expected = [{"steps": 1000, "seconds": 1.5}, {"steps": 2000, "seconds": 3}]
        expected[1]["return"] = -1234.5
        self.assertEqual(self.read(text), expected)

    def test_any_column_may_show_the_decimal_mark(self):
        text = "steps;seconds;return;loss\n2000;3;-190,472;0,000149\n"
        self.assertEqual(self.read(text)[0]["return"], -190.472)

    def test_a_column_s_name_may_be_in_words(self):
        self.assertEqual(self.read("Steps,Seconds,Eval Return\n1,2,3\n")[0]["eval_return"], 3)

    @parameterized.parameters(
        ("epoch,loss\n1,2\n", "no header"),
        ("steps,seconds\n1,2\nTotal,2\n", "line 3, steps: .*'Total'"),
        ("steps,seconds\n1,2,5\n", "line 2 has more cells"),
        ("steps,seconds\n,2\n", "line 2 has no steps"),
        ("steps;seconds;return\n1;2;-190,472\n", "decimals or thousands"),
        ("steps;seconds\n1;2,5\n2;3.5\n", "two decimal marks"),
    )
    def test_refuses(self, text, message):
        with self.assertRaisesRegex(UserError, f"metrics.csv: .*{message}"):
            self.read(text)


class PlotTest(Folder):
    @parameterized.parameters((True, [12, 14]), (False, [2, 4]))
    def test_mean_and_band_cover_what_all_runs_share(self, all_evaluated, expected):
        self.write("a", 0, returns=(1, 2), evaluated=True)
        self.write("b", 1, returns=(3, 6, 9), evaluated=all_evaluated)
        by_steps, _ = report.draw(self.sections()).axes
        tail, mean = by_steps.lines
        np.testing.assert_allclose(mean.get_data(), [[100, 200], expected])
        np.testing.assert_allclose(tail.get_xdata(), [200, 300])
        top = by_steps.collections[0].get_paths()[0].vertices[:, 1].max()
        self.assertAlmostEqual(top, expected[1] + 2 * stats.t.ppf(0.975, 1), places=4)


class CommandTest(Folder):
    def test_draws_odd_labels_without_tensorflow(self):
        names = ("_first", r"$\bad{$")
        for name in names:
            self.write(name, seed=None)
        (self.write("idle", seed=None) / "metrics.csv").write_text("steps,seconds\n1,1\n")
        program = (
            "import sys, matplotlib; from tfpolicies.cli import main\n"
            "matplotlib.rcParams['svg.fonttype'] = 'none'\n"
            "assert main.main(sys.argv[1:]) == 0\n"
            "assert not {'tensorflow', 'keras', 'scipy'} & set(sys.modules)"
        )
        result = subprocess.run(
            [sys.executable, "-c", program, "compare", *names, "idle", "--out=plots/a.svg"],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            cwd=self.root, capture_output=True, text=True,
        )  # fmt: skip
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("no episodes", result.stdout)
        for name in names:
            self.assertIn(name, result.stdout)
            self.assertIn(f">{name}<", (self.root / "plots/a.svg").read_text())

    @parameterized.parameters(
        ("", 2, "required: DIR. See"),
        ("{}/absent", 1, "absent does not exist"),
        ("{}", 1, "Found no run"),
        ("{} --out=plot", 1, "--out must end in"),
    )
    def test_refuses(self, line, status, message):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            words = [word.format(self.root) for word in line.split()]
            self.assertEqual(main.main(["compare", *words]), status)
        self.assertIn(message, said.getvalue())


if __name__ == "__main__":
    absltest.main()
