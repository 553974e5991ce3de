import contextlib
import io
import os
import subprocess
import sys
import textwrap
from unittest import mock

from absl.testing import absltest, parameterized

from tfpolicies.cli import command, export, main


def _python(program, **environment):
    inherited = {key: value for key, value in os.environ.items() if key != "TF_CPP_MIN_LOG_LEVEL"}
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env={**inherited, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        capture_output=True,
        text=True,
    )


class DispatchTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.export = self.enter_context(mock.patch.object(export, "run"))
        self.out = self.enter_context(contextlib.redirect_stdout(io.StringIO()))
        self.err = self.enter_context(contextlib.redirect_stderr(io.StringIO()))

    @parameterized.parameters(
        ("p a_b --batch-size 3 --greedy-only", ("a_b", 3, None, True)),
        ("--batch_size=3 --greedy_only p a_b", ("a_b", 3, None, True)),
        ("p d --greedy-only --no-greedy-only --import=x_y=z", ("d", None, ["x_y=z"], False)),
        ("p -- --a_b", ("--a_b", None, None, None)),
    )
    def test_flags_take_hyphens_or_underscores_and_values_are_untouched(self, line, expected):
        found = main.parse(["export", *line.split()])
        self.assertEqual(
            (str(found.out), found.batch_size, found.imports, found.greedy_only), expected
        )

    @parameterized.parameters("1e5", "100k", "100K", "0.1M", "100,000", "100_000", "100 000")
    def test_whole_numbers_are_taken_as_people_write_them(self, text):
        self.assertEqual(main.parse(["export", "p", "d", "--keep", text]).keep, 100_000)

    def test_a_quoted_tilde_is_home(self):
        with mock.patch.dict(os.environ, HOME="/home/someone"):
            self.assertEqual(str(main.parse(["check", "~/d"]).directory), "/home/someone/d")

    @parameterized.parameters(
        ("export p d --keep=1.5", "--keep: expected a whole number"),
        ("export p d --keep=100.000", "'100.000'"),
        ("export p d --keep=1,5", "'1,5'"),
        ("export p d --keep=0", "from 1"),
        ("export p d --format pickle", "expected one of saved_model, onnx, litert"),
        ("train --checkpoint-seconds nan", "--checkpoint-seconds: expected a number"),
        ("train --checkpoint-seconds 5m", "without a unit"),
        ("sevre", "invalid choice: 'sevre'"),
        ("export p", "required: DIR"),
        ("export p d b", "Unexpected b"),
        ("export p d --batch-siz=2", "Unexpected --batch-siz; did you mean --batch-size"),
        ("export p d --keep", "expected one argument"),
    )
    def test_usage_errors_are_one_line(self, line, message):
        self.assertEqual(main.main(line.split()), 2)
        (said,) = self.err.getvalue().splitlines()
        self.assertIn(message, said)
        self.export.assert_not_called()

    @parameterized.parameters(
        (command.UserError("two\n  lines"), 1, "tfpolicies: two lines"),
        (PermissionError(13, "Permission denied", "out"), 1, "tfpolicies: out: Permission denied."),
        (KeyboardInterrupt(), 130, "Interrupted."),
    )
    def test_failures_have_no_traceback(self, error, status, said):
        self.export.side_effect = error
        self.assertEqual(main.main(["export", "p", "d"]), status)
        self.assertEqual(self.err.getvalue().strip(), said)

    def test_a_bug_is_not_passed_off_as_the_user_s_mistake(self):
        self.export.side_effect = ValueError
        self.assertRaises(ValueError, main.main, ["export", "p", "d"])

    def test_help_shows_usage_flags_and_defaults(self):
        self.assertEqual(main.main(["help", "serve"]), 0)
        self.assertContainsInOrder(
            ["tfpolicies serve", "Serves the export", "--rest-port", "Default: 8501", "--stand-in"],
            self.out.getvalue(),
        )


class ProcessTest(parameterized.TestCase):
    def test_no_help_imports_tensorflow(self):
        result = _python("""
            import sys
            from tfpolicies.cli import main
            for words in (["--help"], ["--version"], *([name, "--help"] for name in main.COMMANDS)):
                assert main.main(words) == 0
            assert not {"tensorflow", "keras", "gymnasium", "matplotlib"} & set(sys.modules)
        """)
        self.assertEqual((result.returncode, result.stderr), (0, ""))

    @parameterized.parameters(
        ("pass", {}, False), ("1 / 0", {}, True), ("pass", {"TF_CPP_MIN_LOG_LEVEL": "0"}, True)
    )
    def test_native_logs_show_only_after_a_bug_or_on_request(self, ending, environment, shown):
        program = f"""
            import os, sys
            from tfpolicies.cli import main
            with main.quiet_tensorflow():
                os.write(2, b"native noise")
                print("progress", file=sys.stderr)
                {ending}
        """
        said = _python(program, **environment).stderr
        self.assertIn("progress", said)
        self.assertEqual("native noise" in said, shown)


if __name__ == "__main__":
    absltest.main()
