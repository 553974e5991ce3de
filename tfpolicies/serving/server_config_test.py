import os
import pathlib
import tempfile

from absl.testing import absltest
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tfpolicies import serving


def _configs(text):
    parsed = text_format.Parse(text, model_server_config_pb2.ModelServerConfig())
    return list(parsed.model_config_list.config)


class ModelConfigTest(absltest.TestCase):
    def test_known_text(self):
        self.assertEqual(
            " ".join(serving.model_config({"p": "/m/p"}).split()),
            'model_config_list { config { name: "p" base_path: "/m/p" '
            'model_platform: "tensorflow" } }',
        )

    def test_names_and_paths_stay_text(self):
        name = 'é" } config { name: "\\\n'
        first, second = _configs(serving.model_config({name: 'a "b"', "c": "scheme://bucket/c"}))
        self.assertEqual((first.name, first.base_path), (name, os.path.abspath('a "b"')))
        self.assertEqual(second.base_path, "scheme://bucket/c")

    def test_a_version_directory_is_pinned(self):
        base = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        (base / "3").mkdir()
        (base / "3/saved_model.pb").touch()
        one, every = _configs(serving.model_config({"a": base / "3", "b": base}, all_versions=True))
        self.assertEqual((one.base_path, every.base_path), (str(base), str(base)))
        self.assertEqual(list(one.model_version_policy.specific.versions), [3])
        self.assertTrue(every.model_version_policy.HasField("all"))
        with self.assertRaisesRegex(ValueError, "named by a number"):
            serving.model_config({"a": (base / "3").rename(base / "best")})

    def test_labels_keep_their_versions_loaded(self):
        models, labels = {"a": "/m/a", "b": "/m/b"}, {"a": {"stable": 3, "canary": 7, "old": 3}}
        labelled, plain = _configs(serving.model_config(models, labels=labels))
        self.assertEqual(dict(labelled.version_labels), labels["a"])
        self.assertEqual(list(labelled.model_version_policy.specific.versions), [3, 7])
        self.assertFalse(plain.version_labels or plain.HasField("model_version_policy"))
        every, _ = _configs(serving.model_config(models, labels=labels, all_versions=True))
        self.assertTrue(every.model_version_policy.HasField("all") and every.version_labels)

    def test_bad_labels(self):
        models = {"a": self.enter_context(tempfile.TemporaryDirectory())}
        for labels, message in (
            ({"stable": 1}, r"keys among \['a'\]"),
            ({"a": ["stable"]}, "expected a mapping such as"),
            ({"a": {"": 1}}, "label such as"),
            ({"a": {"stable": "1"}}, "labels/stable"),
            ({"a": {"stable": 1}}, "has no version 1"),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), message):
                serving.model_config(models, labels=labels)

    def test_bad_input(self):
        self.assertRaisesRegex(TypeError, "mapping", serving.model_config, "/m/p")
        self.assertRaisesRegex(ValueError, "at least one", serving.model_config, {})
        self.assertRaisesRegex(ValueError, "empty", serving.model_config, {"": "/m/p"})
        self.assertRaisesRegex(ValueError, "as a pattern", serving.model_config, {"p": "/m/p[1]"})


if __name__ == "__main__":
    absltest.main()
