import json
import math
import pathlib
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from tfpolicies.cli import score_file
from tfpolicies.cli.command import UserError


class ScoreFileTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.directory / score_file.FILE

    def test_round_trip(self):
        self.assertIsNone(score_file.read(self.directory))
        score_file.write(
            self.directory, steps=np.int64(500), returns=np.float32([1, 5]), lengths=[10, 21],
            successes=[True, False],
        )  # fmt: skip
        self.assertEqual(score_file.read(self.directory), score_file.Score(500, 2, 3, 2, 15.5, 0.5))

    def test_what_is_unknown_or_infinite_is_still_json(self):
        score_file.write(self.directory, steps=None, returns=[-math.inf], lengths=[1])
        json.loads(self.path.read_text(), parse_constant=self.fail)
        score = score_file.read(self.directory)
        self.assertEqual((score.steps, score.success_rate), (None, None))
        self.assertTrue(math.isnan(score.mean_return))

    def test_needs_an_episode(self):
        with self.assertRaisesRegex(ValueError, "at least one"):
            score_file.write(self.directory, steps=1, returns=[], lengths=[])

    @parameterized.parameters(
        ("", "is damaged"),
        ("[]", "in braces"),
        ('{"format_version": 2}', "upgrade tfpolicies"),
        ('{"steps": 1}', "episodes is missing"),
        ('{"steps": 1, "episodes": 1, "mean_return": "high"}', "mean_return: .*high"),
    )
    def test_refuses(self, text, message):
        self.path.write_text(text)
        with self.assertRaisesRegex(UserError, f"score.json.*{message}"):
            score_file.read(self.directory)


if __name__ == "__main__":
    absltest.main()
