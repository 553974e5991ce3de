"""The pin and the reference are those of today's API, and the examples keep to it."""

import ast
import os
import pathlib
import re

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl import app
from absl.testing import absltest, parameterized

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # The pin includes the TF-Agents adapters.

from tools import api, structure

ROOT = pathlib.Path(__file__).absolute().parent.parent
PINNED = (ROOT / api.PIN).read_text("utf-8").splitlines()
HINT = "Run `python -m tools.api`. If a line goes, the changelog needs the upgrade step."


class ApiTest(parameterized.TestCase):
    def test_names_signatures_settings_and_flags_are_pinned(self):
        self.assertSameElements(PINNED, api.pin(), HINT)

    def test_the_reference_is_current(self):
        self.assertMultiLineEqual((ROOT / api.REFERENCE).read_text("utf-8"), api.reference(), HINT)

    def test_everything_public_has_a_docstring(self):
        self.assertEmpty([name for name, value in api.public_objects() if not value.__doc__])

    @parameterized.parameters("td3.py", "safety_clamp.py")
    def test_the_example_uses_only_pinned_names(self, file):
        example = ast.parse((ROOT / "examples" / file).read_bytes())
        names = {line.partition("(")[0].replace(" setting ", ".").split("=")[0] for line in PINNED}
        words = {word for name in names for word in name.split(".")}
        used = set()
        for node in ast.walk(example):
            if isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                for path in (f"{getattr(node, 'module', '')}.{each.name}" for each in node.names):
                    if "tfpolicies" in path:
                        self.assertContainsSubset(path.strip(".").split("."), words)
        sources = [
            p for p in (ROOT / "tfpolicies").rglob("*.py") if not p.name.endswith("_test.py")
        ]
        ours = {
            name for p in sources for name in structure.defined_names(ast.parse(p.read_bytes()))
        }
        others = keras.Layer, np, np.random, tf, gymnasium, gymnasium.Wrapper, app, pathlib, ROOT
        theirs = {name for each in others for name in dir(each)}
        flags = re.findall(r"DEFINE_\w+\('(\w+)'", ast.unparse(example))
        own = {*structure.defined_names(example), *flags, "_replace"}
        unpinned = used - words - own
        self.assertEmpty((unpinned & ours) - theirs)
        self.assertEmpty([name for name in unpinned if name[0] == "_" and name != "__init__"])


if __name__ == "__main__":
    absltest.main()
