import hypothesis
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

from tfpolicies.runtimes import interface
from tools import suite

_KEYS = st.text(".x20_/-aé ", max_size=6) | st.text(max_size=4) | st.integers(-2, 2)


class NamesTest(parameterized.TestCase):
    @parameterized.parameters(
        ((), "observation"),
        (("goal", 0), "observation/goal/0"),
        (("Pos", "arm.x_vel", "a-b", "_x"), "observation/Pos/arm.x_vel/a-b/_x"),
        (("joint angle",), "observation/joint.x20.angle"),
        (("a/b",), "observation/a.x2f.b"),
        (("é",), "observation/.xe9."),
        (("",), "observation/.x."),
    )
    def test_known_names(self, path, name):
        self.assertEqual(interface.tensor_names("observation", [path]), [name])

    def test_separates_names_that_tensorflow_would_confuse(self):
        self.assertEqual(interface.tensor_names("o", [("a", "b"), ("a_b",)]), ["o/a/b", "o/a_b.x."])
        self.assertEqual(interface.tensor_names("o", [(0,), ("0",)]), ["o/0", "o/0.x."])

    @hypothesis.settings(
        derandomize=True, deadline=None, database=None, max_examples=300 if suite.IS_LONG else 40
    )
    @hypothesis.given(st.lists(st.lists(_KEYS, min_size=1, max_size=2).map(tuple), max_size=6))
    def test_names_are_valid_and_distinct(self, paths):
        found = interface.tensor_names("state", paths)
        as_arguments = {"".join(c if c.isalnum() else "_" for c in name) for name in found}
        self.assertLen(as_arguments, len(paths))
        for name in found:
            self.assertRegex(name, r"\A[A-Za-z0-9.][A-Za-z0-9_./-]*\Z")


if __name__ == "__main__":
    absltest.main()
