"""Clones a spreadsheet's logs, and judges the clone, from the shell."""

import argparse
import contextlib
import functools
import io
import pathlib
import shlex
import tempfile

import gymnasium
import numpy as np
from absl.testing import absltest

import tfpolicies
from tfpolicies.cli import main
from tfpolicies.cli.logs import arguments

_COLUMNS = "--column observation=age,price --column action=item"
_SPACES = "--observation-space 'Box([0, 0], [99, 9])' --action-space 'Discrete(3)'"
poles = functools.partial(gymnasium.make_vec, "CartPole-v1", 3)
taxis = functools.partial(gymnasium.make_vec, "Taxi-v4", 2)


class CommandsTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        random = np.random.default_rng(0)
        self.seen, self.item = (
            random.uniform(0, 9, (400, 2)).round(2),
            random.choice([0, 2, 2, 2, 1], 400),
        )
        lines = [
            f"{age};{price};{item};{int(item == 2)};{0.6 if item == 2 else 0.2}".replace(".", ",")
            for (age, price), item in zip(self.seen, self.item)
        ]
        (self.folder / "a.csv").write_text("\n".join(["Age;Price;Item;Click;Propensity", *lines]))

    def command(self, line, status=0):
        words = [word.replace("@", f"{self.folder}/") for word in shlex.split(line)]
        with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
            self.assertEqual(main.main(words), status, said.getvalue())
        return said.getvalue()

    def test_clone_and_estimate(self):
        clone = f"clone @*.csv --out @run {_COLUMNS} {_SPACES} --set xla=false --steps 20"
        self.assertIn("After 20 updates: loss", self.command(clone))
        self.assertIn("Pass --resume", self.command(clone, 1))
        self.command(f"{clone} --resume")
        self.assertEqual([each.name for each in (self.folder / "run/export").iterdir()], ["1"])

        estimate = f"estimate @run @a.csv {_COLUMNS}"
        self.assertRegex(self.command(estimate, 1), "'reward' is missing.*--column FIELD=NAMES")
        chances = np.exp(
            tfpolicies.load(self.folder / "run/policy.keras").log_probs(self.seen, self.item)
        )
        weights = chances / np.where(self.item == 2, 0.6, 0.2)
        said = self.command(f"{estimate} --column reward=click")
        self.assertStartsWith(said, f"{np.average(self.item == 2, weights=weights):.4g} (")
        said = self.command(f"{estimate} --column reward=click --greedy")
        self.assertGreater(float(said.split()[0]), 0.95)

    def test_files_that_a_shell_lists_are_put_in_order(self):
        parser = argparse.ArgumentParser()
        arguments.add(parser)
        paths = [self.folder / name for name in ("part-10.csv", "part-9.csv")]
        list(map(pathlib.Path.touch, paths))
        with arguments.logs(parser.parse_args(list(map(str, paths)))) as logs:
            self.assertEqual(logs.paths, paths[::-1])

    def test_mistakes_leave_nothing_behind(self):
        for words, message in (
            ("@a.csv", "Expected --init, or --env"),
            (f"@b.csv {_SPACES}", "b.csv: No such logs"),
            (f"@a.csv {_SPACES}", "'observation' is missing"),
            (f"@a.csv {_COLUMNS} {_SPACES.replace('(3)', '(2)')}", "row .* of .*action within"),
            (f"@a.csv {_COLUMNS} {_SPACES.replace('Discrete', 'Text')}", "one of Box"),
            (f"@a.csv {_COLUMNS} --env CartPole-v1", "expected 4 numbers in a row, got 2"),
            (f"@a.csv {_COLUMNS} --env {__name__}:poles", "expected 4 numbers in a row, got 2"),
            (f"@a.csv --env {__name__}:taxis", "offers an action mask"),
        ):
            self.assertRegex(self.command(f"clone {words} --out @run", 1), message)
            self.assertFalse((self.folder / "run").exists())


if __name__ == "__main__":
    absltest.main()
