import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from numpy.testing import assert_allclose, assert_array_equal

from tfpolicies import optimize
from tools import suite

_MODES = {
    "eager": lambda function: function,
    "traced": tf.function,
    "xla": tf.function(jit_compile=True),
}
_SLOW_TEST_MODES = list(_MODES) if suite.IS_LONG else ["traced"]
_ALL_MODES = parameterized.named_parameters(*_MODES.items())


def _flat(parts):
    return np.concatenate([np.ravel(part.numpy()) for part in parts])


class _Softmax:
    """A linear softmax policy in Keras, whose Fisher matrix has a closed form."""

    def __init__(self, dtype="float64"):
        rng = np.random.default_rng(0)
        self.x = rng.normal(size=(20, 2)).astype(dtype)
        self.advantages = rng.normal(size=(20, 3)).astype(dtype)
        self.layer = keras.layers.Dense(3, dtype=dtype)
        self.layer.build((None, 2))
        self.layer.set_weights([rng.normal(size=(2, 3)), np.array([-0.0, 0.5, 1.0])])
        self.variables = [*self.layer.trainable_variables, tf.Variable([1.0])]
        self.reference = tf.nn.log_softmax(self.layer(self.x))

    def surrogate(self):
        return tf.reduce_sum(tf.nn.softmax(self.layer(self.x)) * self.advantages) / 20

    def kl(self):
        change = self.reference - tf.nn.log_softmax(self.layer(self.x))
        return tf.reduce_sum(tf.exp(self.reference) * change) / 20

    def fisher_and_gradient(self):
        fisher, gradient = np.zeros((10, 10)), np.zeros(10)
        for x, p, advantage in zip(self.x, np.exp(self.reference), self.advantages):
            for action in range(3):
                score = np.append(np.outer([*x, 1], np.eye(3)[action] - p), 0)
                fisher += p[action] * np.outer(score, score) / 20
                gradient += p[action] * advantage[action] * score / 20
        return fisher, gradient


class FisherTest(parameterized.TestCase):
    @_ALL_MODES
    def test_equals_the_dense_product(self, mode):
        model, rng = _Softmax(), np.random.default_rng(1)
        vector = [tf.constant(rng.normal(size=v.shape), v.dtype) for v in model.variables]
        product = mode(lambda: optimize.fisher_vector_product(model.kl, model.variables, vector, 2))
        expected = (model.fisher_and_gradient()[0] + 2 * np.eye(10)) @ _flat(vector)
        assert_allclose(_flat(product()), expected, rtol=1e-10)

    def test_sparse_gradients(self):
        table = tf.Variable([1.0, 2.0, 3.0])
        kl = lambda: tf.reduce_sum(tf.gather(table, [0, 0, 2]) ** 2)
        assert_allclose(optimize.fisher_vector_product(kl, [table], [[1.0] * 3])[0], [4, 0, 2])


class ConjugateGradientTest(parameterized.TestCase):
    @_ALL_MODES
    def test_equals_a_direct_solve(self, mode):
        rng = np.random.default_rng(0)
        root, target = rng.normal(size=(6, 6)), rng.normal(size=6)
        matrix = root @ root.T + np.eye(6)
        product = lambda parts: tf.split(tf.linalg.matvec(matrix, tf.concat(parts, 0)), [2, 4])
        solution = mode(lambda: optimize.conjugate_gradient(product, [target[:2], target[2:]]))()
        assert_allclose(_flat(solution), np.linalg.solve(matrix, target), rtol=1e-4)

    @parameterized.parameters((0.0, 1.0), (-1.0, 1.0), (1.0, 0.0))
    def test_no_curvature_or_target_gives_zero(self, matrix, target):
        (solution,) = optimize.conjugate_gradient(lambda parts: [matrix * parts[0]], [target])
        self.assertEqual(solution, 0)


class LineSearchTest(parameterized.TestCase):
    @parameterized.product(
        mode=_SLOW_TEST_MODES,
        case=[
            (lambda x: x, 0.07, 0.25),  # The KL limit decides.
            (lambda x: -((x - 0.2) ** 2), 9.0, 0.25),  # The longer steps overshoot.
            (lambda x: tf.where(x > 0.7, np.inf, x), 9.0, 0.5),
            (lambda x: -x, 9.0, 0.0),
            (lambda x: x, 1e-9, 0.0),
        ],
    )
    def test_takes_the_first_acceptable_step(self, mode, case):
        surrogate, max_kl, fraction = case
        x = tf.Variable(0.0)
        result = _MODES[mode](
            lambda: optimize.line_search(
                lambda: surrogate(x), lambda: x**2, [x], [1.0], max_kl, 4, 0.5
            )
        )()
        self.assertEqual(bool(result.accepted), fraction > 0)
        assert_allclose([x, result.step_fraction, result.kl], [fraction, fraction, fraction**2])


class NaturalStepTest(parameterized.TestCase):
    @parameterized.product(mode=_SLOW_TEST_MODES, dtype=["float32", "float64"])
    def test_equals_the_dense_step(self, mode, dtype):
        model = _Softmax(dtype)
        fisher, gradient = model.fisher_and_gradient()
        fisher += 0.1 * np.eye(10)
        direction = np.linalg.solve(fisher, gradient)
        full_step = direction * np.sqrt(2 * 0.01 / (direction @ fisher @ direction))
        start, before = _flat(model.variables), model.surrogate()
        step = _MODES[mode](
            lambda: optimize.natural_step(model.surrogate, model.kl, model.variables)
        )
        result = step()
        self.assertTrue(result.accepted)
        assert_allclose(_flat(model.variables) - start, full_step, atol=1e-5)
        measured = [model.kl(), model.surrogate() - before, 1]
        assert_allclose(result[1:], measured, atol=1e-6)

    @parameterized.product(mode=_SLOW_TEST_MODES, advantage=[0.0, np.nan])
    def test_useless_advantages_change_nothing(self, mode, advantage):
        model = _Softmax("float32")
        model.advantages[:] = advantage
        start = _flat(model.variables).tobytes()
        step = _MODES[mode](
            lambda: optimize.natural_step(model.surrogate, model.kl, model.variables)
        )
        assert_array_equal(step(), [0, 0, 0, 0])
        self.assertEqual(_flat(model.variables).tobytes(), start)

    @parameterized.parameters(_SLOW_TEST_MODES)
    def test_failed_search_changes_nothing(self, mode):
        model = _Softmax("float32")
        start = _flat(model.variables).tobytes()
        too_far = lambda: model.kl() + 1
        step = _MODES[mode](
            lambda: optimize.natural_step(model.surrogate, too_far, model.variables)
        )
        result = step()
        self.assertFalse(result.accepted)
        self.assertEqual(_flat(model.variables).tobytes(), start)

    @parameterized.parameters(RuntimeError, KeyboardInterrupt)
    def test_raising_closure_changes_nothing(self, error):
        model = _Softmax("float32")
        start = _flat(model.variables).tobytes()

        def surrogate():
            if _flat(model.variables).tobytes() != start:
                raise error
            return model.surrogate()

        with self.assertRaises(error):
            optimize.natural_step(surrogate, model.kl, model.variables)
        self.assertEqual(_flat(model.variables).tobytes(), start)

    def test_graph_does_not_grow_with_the_step_counts(self):
        model = _Softmax()
        step = tf.function(
            lambda max_kl, n: optimize.natural_step(
                model.surrogate, model.kl, model.variables, max_kl, 0.1, n, n
            )
        )
        graphs = [step.get_concrete_function(tf.constant(0.01), n).graph for n in (2, 50)]
        self.assertLen(graphs[0].get_operations(), len(graphs[1].get_operations()))

    @parameterized.parameters(
        (lambda _: dict(max_kl=0), "max_kl"),
        (lambda _: dict(damping=-1), "damping"),
        (lambda _: dict(cg_steps=0), "cg_steps"),
        (lambda _: dict(backtrack_steps=1.5), "backtrack_steps"),
        (lambda _: dict(backtrack_ratio=1), "backtrack_ratio"),
        (lambda _: dict(variables=[]), "empty"),
        (lambda _: dict(variables=[tf.constant(1.0)]), r"variables\[0\]"),
        (lambda m: dict(variables=m.variables * 2), "twice"),
        (lambda m: dict(kl=lambda: m.kl()[None]), "scalar"),
    )
    def test_bad_arguments(self, changes, message):
        model = _Softmax()
        arguments = dict(surrogate=model.surrogate, kl=model.kl, variables=model.variables)
        with self.assertRaisesRegex((ValueError, TypeError), message):
            optimize.natural_step(**{**arguments, **changes(model)})


if __name__ == "__main__":
    absltest.main()
