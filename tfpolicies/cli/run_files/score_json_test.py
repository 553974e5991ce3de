import json
import math
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from tfpolicies.cli.command import UserError
from tfpolicies.cli.run_files import score_json
from tfpolicies.runs.directory import Run


class ScoreFileTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.run_ = Run(self.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.run_.score

    def test_round_trip(self):
        self.assertIsNone(score_json.read(self.run_))
        played = {"return": np.float32([1, 5]), "length": [10, 21], "is_success": [True, False]}
        score_json.write(self.run_, np.int64(500), played)
        self.assertEqual([*dict(score_json.read(self.run_)).values()], [1, 500, 2, 3, 2, 15.5, 0.5])

    def test_what_is_infinite_is_still_json(self):
        score_json.write(self.run_, 1, {"return": [-math.inf], "length": [1]})
        stored = json.loads(self.path.read_text(), parse_constant=self.fail)
        self.assertEqual((stored["format_version"], "success_rate" in stored), (1, False))
        self.assertTrue(math.isnan(score_json.read(self.run_).mean_return))

    @parameterized.parameters(
        ("", "is damaged"),
        ("[]", "in braces"),
        ('{"format_version": 2}', "Upgrade tfpolicies"),
        ('{"steps": 1}', "episodes is missing"),
        ('{"steps": 1, "episodes": 1, "mean_return": "high"}', "mean_return: .*high"),
    )
    def test_refuses(self, text, message):
        self.path.write_text(text)
        with self.assertRaisesRegex(UserError, f"score.json.*{message}"):
            score_json.read(self.run_)


if __name__ == "__main__":
    absltest.main()
