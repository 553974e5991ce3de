import contextlib
import io
import os
import subprocess
import sys
import textwrap
import types
from unittest import mock

from absl import flags
from absl.testing import absltest, parameterized

from tfpolicies.cli import command, main


def _define_flags(options):
    flags.DEFINE_integer("num_envs", 1, "How many.", lower_bound=1, flag_values=options)
    flags.DEFINE_string("out", None, "Where.", flag_values=options)
    flags.DEFINE_bool("stand_in", False, "Pretend.", flag_values=options)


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
        self.command = types.ModuleType("toy", "Does little.")
        vars(self.command).update(ARGUMENTS=("DIR",), define_flags=_define_flags, run=mock.Mock())
        self.enter_context(mock.patch.dict(sys.modules, {"tfpolicies.cli.toy": self.command}))
        self.enter_context(mock.patch.dict(main.COMMANDS, toy="A toy."))
        self.out = self.enter_context(contextlib.redirect_stdout(io.StringIO()))
        self.err = self.enter_context(contextlib.redirect_stderr(io.StringIO()))

    @parameterized.parameters(
        ("a-b --num-envs 3 --stand-in", ("a-b", 3, None, True)),
        ("--num_envs=3 --stand_in a-b", ("a-b", 3, None, True)),
        ("d --stand-in --no-stand-in --out=x-y=z", ("d", 1, "x-y=z", False)),
        ("d --out --a-b", ("d", 1, "--a-b", False)),
        ("-- --a-b", ("--a-b", 1, None, False)),
    )
    def test_flags_take_hyphens_or_underscores_and_values_are_untouched(self, line, expected):
        self.assertEqual(main.main(["toy", *line.split()]), 0)
        options, directory = self.command.run.call_args.args
        self.assertEqual((directory, options.num_envs, options.out, options.stand_in), expected)

    @parameterized.parameters("1e5", "100k", "100K", "0.1M", "100,000", "100_000", "100 000")
    def test_whole_numbers_are_taken_as_people_write_them(self, text):
        self.assertEqual(main.main(["toy", "d", "--num-envs", text]), 0)
        self.assertEqual(self.command.run.call_args.args[0].num_envs, 100_000)

    def test_a_quoted_tilde_is_home(self):
        with mock.patch.dict(os.environ, HOME="/home/someone"):
            self.assertEqual(main.main(["toy", "~/d"]), 0)
        self.assertEqual(self.command.run.call_args.args[1], "/home/someone/d")

    @parameterized.parameters(
        ("toy d --num-envs=1.5", "--num-envs: expected a whole number"),
        ("toy d --num-envs=100.000", "'100.000'"),
        ("toy d --num-envs=1,5", "'1,5'"),
        ("train --checkpoint-seconds nan", "--checkpoint-seconds: expected a number"),
        ("train --checkpoint-seconds 5m", "without a unit"),
        ("train --algo dqn", "expected one of sac, ppo, trpo"),
        ("sevre", "Unknown command 'sevre'. Did you mean serve?"),
        ("toy", "Missing DIR"),
        ("toy a b", "Unexpected argument 'b'"),
        ("toy d --num-env=2", "Unknown flag --num-env. Did you mean --num-envs?"),
        ("toy d --num-envs=many", "many"),
        ("toy d --num-envs=0", "positive"),
        ("toy d --out", "Missing value"),
    )
    def test_usage_errors_are_one_line(self, line, message):
        self.assertEqual(main.main(line.split()), 2)
        (said,) = self.err.getvalue().splitlines()
        self.assertIn(message, said)
        self.command.run.assert_not_called()

    @parameterized.parameters(
        (command.UserError("two\n  lines"), 1, "tfpolicies: two lines"),
        (PermissionError(13, "Permission denied", "out"), 1, "tfpolicies: out: Permission denied."),
        (KeyboardInterrupt(), 130, "Interrupted."),
    )
    def test_failures_have_no_traceback(self, error, status, said):
        self.command.run.side_effect = error
        self.assertEqual(main.main(["toy", "d"]), status)
        self.assertEqual(self.err.getvalue().strip(), said)

    def test_a_bug_is_not_passed_off_as_the_user_s_mistake(self):
        self.command.run.side_effect = ValueError
        self.assertRaises(ValueError, main.main, ["toy", "d"])

    def test_help_shows_usage_flags_and_defaults(self):
        self.assertEqual(main.main(["toy", "--help"]), 0)
        self.assertContainsInOrder(
            ["tfpolicies toy DIR", "Does little.", "--num-envs", "Default: 1", "--stand-in"],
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
            from tfpolicies.cli import quiet
            with quiet.quiet_tensorflow():
                os.write(2, b"native noise")
                print("progress", file=sys.stderr)
                {ending}
        """
        said = _python(program, **environment).stderr
        self.assertIn("progress", said)
        self.assertEqual("native noise" in said, shown)


if __name__ == "__main__":
    absltest.main()
