"""What an ONNX file's reader relies on. The contract suite runs every head through one."""

import pathlib
import tempfile

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from absl.testing import absltest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal

import tfpolicies
from tfpolicies import ActorPolicy, heads, networks

_VECTOR = spaces.Box(-5, 5, (3,), np.float64)


class _Applies(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


class OnnxTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "p.onnx")

    def session(self, policy, **options):
        tfpolicies.export_onnx(policy, self.path, **options)
        onnx.checker.check_model(self.path, full_check=True)
        return onnxruntime.InferenceSession(self.path)

    def test_large_weights_are_in_the_file_and_are_no_inputs(self):
        picture = spaces.Box(0, 255, (8, 8, 4), np.uint8)
        reader = networks.ConvNet([(600, 8, 1)], 300)
        policy = ActorPolicy(picture, _VECTOR, networks.MLP(()), preprocessors=reader)
        session, rows = self.session(policy), np.stack([picture.sample() for _ in range(3)])
        self.assertEqual([each.name for each in onnx.load(self.path).graph.input], ["observation"])
        (actions,) = session.run(None, {"observation": rows})
        assert_allclose(actions, policy.actions(rows, deterministic=True), atol=1e-5)

    def test_names_shapes_state_and_bad_rows(self):
        observed = spaces.Dict(
            {"joint angle": _VECTOR, "action_mask": spaces.Dict(tool=spaces.MultiBinary(3))}
        )
        action = spaces.Dict(force=spaces.Box(0, 2, (2,)), tool=spaces.Discrete(3, start=-1))
        torso = networks.Recurrent(4, after=networks.MLP((4,), "gelu"))
        policy = ActorPolicy(observed, action, torso)
        session = self.session(policy)
        described = lambda values: {each.name: (each.type, each.shape) for each in values}
        self.assertEqual(described(session.get_inputs()), {
            "observation/action_mask/tool": ("tensor(int64)", ["batch", 3]),
            "observation/joint.x20.angle": ("tensor(float)", ["batch", 3]),
            "state/0": ("tensor(float)", ["batch", 4]),
            "first": ("tensor(bool)", ["batch"]),
        })  # fmt: skip
        self.assertEqual(
            list(described(session.get_outputs())), ["action/force", "action/tool", "next_state/0"]
        )
        self.assertEqual({each.domain for each in onnx.load(self.path).opset_import}, {""})

        angles, state = np.ones((3, 3), np.float32), np.full((3, 4), np.nan, np.float32)
        angles[1, 0], mask = np.inf, np.array([[0, 0, 1], [1, 1, 1], [0, 0, 0]])
        given = dict(zip(described(session.get_inputs()), (mask, angles, state, np.ones(3, bool))))
        force, tool, after = session.run(None, given)
        live = policy.act(
            {"joint angle": angles[0], "action_mask": {"tool": mask[0]}}, deterministic=True
        )
        assert_allclose(force[0], live.action["force"], atol=1e-6)
        assert_allclose(after[0], live.state[0], atol=1e-6)  # `first` wipes even NaN.
        assert_equal(tool, [1, -(2**63), -(2**63)])
        assert_equal(np.isnan(force).all(axis=1), [False, True, True])

    def test_a_bad_row_shows_where_the_action_cannot_show_it(self):
        torso = networks.Recurrent(2, after=networks.MLP((2,)))
        session = self.session(ActorPolicy(_VECTOR, spaces.Box(0, 3, (1,), np.uint8), torso))
        x, state = np.zeros((3, 3), np.float32), np.zeros((3, 2), np.float32)
        x[1, 0] = state[2, 0] = np.nan
        given = {"observation": x, "state/0": state, "first": np.zeros(3, bool)}
        assert_equal(np.isnan(session.run(["log_prob"], given)[0]), [False, True, True])

    def test_noise_that_is_not_finite_marks_its_row(self):
        policy = ActorPolicy(_VECTOR, spaces.Discrete(2), networks.MLP(()))
        noise = np.zeros((2, policy.noise_size), np.float32)
        noise[1, 0] = np.nan
        given = {"observation": np.zeros((2, 3), np.float32), "noise": noise}
        action, log_prob = self.session(policy, sample=True).run(["action", "log_prob"], given)
        assert_equal([action < 0, np.isnan(log_prob)], [[False, True]] * 2)

    def test_the_operations_that_we_convert_ourselves(self):
        def features(x):
            flags = tf.where(x > 0, x > 1, x < -1)
            unused = tf.where(x > 0, tf.math.log(x), 0.0)
            return tf.concat(
                [tf.math.log1p(x), tf.math.expm1(x), tf.cast(flags, x.dtype), unused], 1
            )

        policy = ActorPolicy(_VECTOR, spaces.Box(-np.inf, np.inf, (12,)), _Applies(
            lambda x: features(tf.maximum(x, -0.9))), heads.Deterministic())  # fmt: skip
        policy.head.dense.kernel.assign(np.eye(12))
        x = np.float32([[1e-9, -3e-5, 0], [-0.5, 4, 0.7]])
        (got,) = self.session(policy).run(None, {"observation": x})
        logs = np.log(np.where(x > 0, x, 1))
        assert_allclose(got, np.hstack([np.log1p(x), np.expm1(x), x > 1, logs]), rtol=2e-6)

    def test_a_layer_may_hold_a_tensor(self):
        torso = keras.Sequential([keras.layers.Normalization(mean=[1, 2, 3], variance=[4, 1, 9])])
        policy = ActorPolicy(
            _VECTOR, spaces.Box(-np.inf, np.inf, (3,)), torso, heads.Deterministic()
        )
        policy.head.dense.kernel.assign(np.eye(3))
        (got,) = self.session(policy).run(None, {"observation": np.float32([[3, 3, 0]])})
        assert_allclose(got, [[1, 1, -1]], 1e-6)

    def test_a_refusal_leaves_the_old_file(self):
        self.path.write_bytes(b"old")
        policy = ActorPolicy(_VECTOR, _VECTOR, _Applies(tf.math.bessel_i0e), heads.Deterministic())
        with self.assertRaisesRegex(ValueError, "does not convert to ONNX.*BesselI0e"):
            tfpolicies.export_onnx(policy, self.path)
        with self.assertRaisesRegex(ValueError, "draws nothing"):
            tfpolicies.export_onnx(policy, self.path, sample=True)
        self.assertEqual(self.path.read_bytes(), b"old")


if __name__ == "__main__":
    absltest.main()
