import pathlib

from absl.testing import absltest, parameterized

from tools import structure

# Resolving leaves Bazel's runfiles for the checkout.
_ROOT = (pathlib.Path(__file__).parents[1] / "WORKSPACE").resolve().parent
_MAIN = 'if __name__ == "__main__":\n    absltest.main()\n'


class CheckoutTest(absltest.TestCase):
    def test_packages_import_only_their_deps(self):
        self.assertEmpty(structure.layering_problems(_ROOT))

    def test_no_imports_form_a_cycle(self):
        self.assertEmpty(structure.import_cycle(_ROOT))

    def test_no_folder_is_too_full(self):
        self.assertEmpty(structure.full_folders(_ROOT))

    def test_no_module_uses_the_private_names_of_another(self):
        self.assertEmpty(structure.privacy_problems(_ROOT))

    def test_every_test_file_runs(self):
        self.assertEmpty(structure.unrun_tests(_ROOT))


class ChecksTest(parameterized.TestCase):
    def checkout(self, path, text):
        root = self.create_tempdir()
        root.create_file(".bazelignore", "runs\n")
        root.create_file("tfpolicies/__init__.py", '_HOMES = {"Top": "top.thing"}')
        root.create_file("tfpolicies/low/BUILD", 'py_package(deps = ["//tfpolicies:base"])')
        root.create_file("tfpolicies/mid/BUILD", 'py_package(deps = ["//tfpolicies/low"])')
        root.create_file("tfpolicies/top/BUILD", 'py_package(deps = ["//tfpolicies/mid"])')
        root.create_file(path, text)
        return pathlib.Path(root.full_path)

    @parameterized.product(
        path=["tfpolicies/low/a.py", "tfpolicies/a.py"],
        text=[
            "import tfpolicies.top.thing",
            "from tfpolicies import top",
            "from tfpolicies import Top",
            "from tfpolicies.top.thing import Top",
            "import tfpolicies\ntfpolicies.Top()",
            "def f():\n    from tfpolicies import top",
        ],
    )
    def test_upward_import_is_found(self, path, text):
        (problem,) = structure.layering_problems(self.checkout(path, text))
        self.assertIn("uses tfpolicies.top", problem)

    @parameterized.parameters(
        "policy._secret",
        "class A(Base):\n    def f(self):\n        return self._secret",
        "policy._secret = 1",
        "getattr(policy, '_secret')",
        "from tfpolicies.low.a import _secret",
        "tf.__internal__.f()",
        "from tensorflow.lite.python import convert_phase",
        "import keras.src.layers",
    )
    def test_a_private_name_is_found_outside_its_package(self, text):
        root = self.checkout("tfpolicies/top/a.py", text)
        (root / "tfpolicies/low/a.py").write_text("_secret = 1\nstep._replace(x=other._secret)")
        (problem,) = structure.privacy_problems(root)
        self.assertIn("tfpolicies/top/a.py", problem)

    @parameterized.parameters(("other._secret", 1), ("def f(self):\n    self._secret", 0))
    def test_only_a_subclass_may_use_a_private_name_of_its_package(self, text, problems):
        root = self.checkout("tfpolicies/low/b.py", text)
        (root / "tfpolicies/low/a.py").write_text("class A:\n    _secret = 1")
        self.assertLen(structure.privacy_problems(root), problems)

    @parameterized.parameters(
        "from tfpolicies.low import b",
        "from .b import B",
        "def f():\n    import tfpolicies.low.b",
        "if TYPE_CHECKING:\n    from tfpolicies.low.b import B",
    )
    def test_a_cycle_is_found(self, text):
        root = self.checkout("tfpolicies/low/a.py", text)
        (root / "tfpolicies/low/b.py").write_text("B = 1")
        self.assertEmpty(structure.import_cycle(root))
        (root / "tfpolicies/low/b.py").write_text("from tfpolicies.low.a import A")
        self.assertSameElements(
            structure.import_cycle(root), ["tfpolicies.low.a", "tfpolicies.low.b"]
        )

    def test_a_full_folder_is_found(self):
        root = self.checkout("tfpolicies/low/a_test.py", "")
        for index in range(17):
            self.assertEmpty(structure.full_folders(root))
            (root / f"tfpolicies/low/m{index}.py").touch()
        self.assertEqual(structure.full_folders(root), ["tfpolicies/low has 17 modules"])

    def test_relative_import_is_found(self):
        root = self.checkout("tfpolicies/low/a.py", "from .. import top")
        self.assertLen(structure.layering_problems(root), 1)

    def test_downward_imports_pass(self):
        root = self.checkout("tfpolicies/top/a.py", "from tfpolicies import low, mid, specs, Top")
        self.assertEmpty(structure.layering_problems(root))

    def test_package_needs_a_build_file(self):
        root = self.checkout("tfpolicies/new/a.py", "")
        self.assertEqual(structure.layering_problems(root), ["tfpolicies/new has no BUILD file"])

    @parameterized.parameters(
        ("tfpolicies/low/a_test.py", "", "no main"),
        ("tfpolicies/low/a_test.py", 'if __name__ == "__main__":\n    pass', "no main"),
        ("tfpolicies/low/test_a.py", _MAIN, "no target"),
        ("examples/a_test.py", _MAIN, "no target"),
    )
    def test_unrun_test_is_found(self, path, text, reason):
        (problem,) = structure.unrun_tests(self.checkout(path, text))
        self.assertIn(reason, problem)


if __name__ == "__main__":
    absltest.main()
