import hypothesis
from absl.testing import absltest, parameterized
from hypothesis import strategies

from tfpolicies.cli import literals
from tools import suite

_JSON = strategies.recursive(
    strategies.none()
    | strategies.booleans()
    | strategies.integers()
    | strategies.floats(allow_nan=False, allow_infinity=False)
    | strategies.text(),
    lambda parts: strategies.lists(parts) | strategies.dictionaries(strategies.text(), parts),
    max_leaves=5,
)


class CallsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("8", 8),
        ("-1e-3", -0.001),
        ("False", False),
        ("true", True),
        ("none", None),
        ("rgb_array", "rgb_array"),
        ("4x4", "4x4"),
        ("007", "007"),
        ("2020_01", "2020_01"),
        ("1,00,000", "1,00,000"),
        ("100_000", 100_000),
        ("'8'", "8"),
        ("84,84", [84, 84]),
        ("[SF, HG]", ["SF", "HG"]),
        ("maps/a b.xml", "maps/a b.xml"),
        ("a=b", "a=b"),
        ("__import__('os').getcwd()", "__import__('os').getcwd()"),
        ("", ""),
        ("Monza#2", "Monza#2"),
        ("3#hard", "3#hard"),
        ("\u00b5m", "\u00b5m"),
        ("[m\u00ba, Zu\u0308rich]", ["m\u00ba", "Zu\u0308rich"]),
    )
    def test_a_value_is_a_literal_or_stays_text(self, text, value):
        (found,) = literals.keyword_arguments([f"name={text}"]).values()
        self.assertEqual((found, type(found)), (value, type(value)))

    @parameterized.parameters(
        ("100,000", "one number or several"), ("0,500", "one number"), ("{0: 1.5}", "only text")
    )
    def test_a_value_that_could_not_be_kept_as_typed_is_refused(self, text, message):
        self.assertRaisesRegex(ValueError, message, literals.keyword_arguments, [f"name={text}"])

    @suite.long
    @hypothesis.settings(max_examples=100, deadline=None, derandomize=True, database=None)
    @hypothesis.given(_JSON)
    def test_any_value_comes_back_from_its_repr(self, value):
        self.assertEqual(literals.keyword_arguments([f"x={value!r}"]), {"x": value})
        self.assertEqual(literals.call(f"m:C(x={value!r})").kwargs, {"x": value})

    @parameterized.parameters(
        ("a.b:Wrapper", ("a.b", "Wrapper", [], {})),
        ("a.b.Wrapper", ("a.b", "Wrapper", [], {})),
        ("mine.py:Wrapper(0.5)", ("mine.py", "Wrapper", [0.5], {})),
        ("Resize((84, 84), mode=zero)", ("", "Resize", [(84, 84)], {"mode": "zero"})),
    )
    def test_calls(self, text, call):
        self.assertEqual(literals.call(text), call)

    @parameterized.parameters("", "a:B(", "a:B(open('x'))", "a:B()()", "a:B(x=1) + f()", "a:B,x=1")
    def test_anything_else_is_refused(self, text):
        with self.assertRaisesRegex(ValueError, "expected module:Class"):
            literals.call(text)


if __name__ == "__main__":
    absltest.main()
