import pathlib

from absl.testing import absltest, parameterized

from tools import count_results

_PASS = "<testcase/>"
_FAIL = "<testcase><failure/></testcase>"
_SKIP = '<testcase status="notrun"/>'


class CountTest(parameterized.TestCase):
    @parameterized.parameters(
        (_PASS + _PASS + _SKIP, "PASSED", "SUCCESS", (2, 0)),
        (_PASS + _FAIL + _FAIL, "FAILED", "TESTS_FAILED", (1, 2)),
        (_PASS, "TIMEOUT", "TESTS_FAILED", (1, 1)),
        ("<cut", "FAILED", "TESTS_FAILED", (0, 1)),
        (_PASS, "PASSED", "BUILD_FAILURE", (1, 1)),
    )
    def test_counts(self, cases, status, exit_code, expected):
        report = self.create_tempfile(content=f"<testsuite>{cases}</testsuite>")
        output = {"name": "test.xml", "uri": pathlib.Path(report.full_path).as_uri()}
        events = [
            {"testResult": {"status": status, "testActionOutput": [output]}},
            {"finished": {"exitCode": {"name": exit_code}}},
        ]
        self.assertEqual(count_results.count(events), expected)

    def test_no_run_is_a_failure(self):
        self.assertEqual(count_results.count([]), (0, 1))


if __name__ == "__main__":
    absltest.main()
