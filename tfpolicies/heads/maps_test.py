"""Heads on an embedding that is a map of cells."""

import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

from tfpolicies import ActorPolicy, heads, testing, values
from tools import suite

_GRID = {"grid": spaces.Box(-1, 1, (2, 3, 4))}
_CELLS = spaces.Box(-1, 1, (2, 3))
_VIEW = np.random.default_rng(0).uniform(-1, 1, (2, 3, 4))


def _torso(*layers):
    grid = keras.Input((2, 3, 4), name="grid")
    return keras.Model({"grid": grid}, keras.Sequential([keras.layers.Conv2D(5, 1), *layers])(grid))


def _policy(action, head=None, torso=None):
    keras.utils.set_random_seed(0)
    policy = ActorPolicy(_GRID, action, torso or _torso(), head)
    for weight in policy.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    return policy


class MapsTest(parameterized.TestCase):
    @parameterized.parameters(
        (spaces.MultiDiscrete(np.full((2, 3), 4)), heads.Categorical),
        (spaces.MultiDiscrete(np.tile([2, 4], (2, 3, 1))), heads.Categorical),
        (spaces.MultiDiscrete([2, 4] * 6), heads.Categorical),
        (spaces.MultiBinary([2, 3]), heads.Bernoulli),
        (spaces.Box(-1, 1, (2, 3, 2)), heads.Gaussian),
        (_CELLS, heads.Beta),
        (_CELLS, heads.Deterministic),
    )
    def test_each_cell_acts_on_its_own_features_by_one_rule(self, action, head):
        policy, order = _policy(action, head()), [4, 0, 5, 2, 1, 3]
        moved = _VIEW.reshape(6, 4)[order].reshape(2, 3, 4)
        with suite.op_by_op():
            both = policy.distribution({"grid": np.stack([_VIEW, moved])})
        for moment in (both.mean(), both.variance()):
            plain, permuted = np.reshape(moment, (2, 6, -1))
            np.testing.assert_allclose(permuted, plain[order], atol=0.02)
        self.assertGreater(np.ptp(np.reshape(both.mean(), (2, 6, -1))[0], axis=0).min(), 0.1)

    def test_one_choice_among_the_cells(self):
        policy = _policy(spaces.Discrete(12))
        cells = policy.torso({"grid": np.float32([_VIEW])})[0].numpy()
        kernel, bias = policy.head.get_weights()
        logits = policy.distribution({"grid": _VIEW}).logits
        np.testing.assert_allclose(logits, (cells @ kernel + bias).ravel(), atol=1e-5)

    def test_a_map_of_logits(self):
        policy = _policy(
            spaces.MultiDiscrete(np.full((2, 3), 5)), heads.Categorical(inputs="logits")
        )
        wanted = policy.torso({"grid": np.float32([_VIEW])})[0]
        np.testing.assert_allclose(policy.distribution({"grid": _VIEW}).logits, wanted, atol=1e-6)

    def test_refusals(self):
        for action in (spaces.Box(-1, 1, (3, 2)), spaces.MultiDiscrete([2] * 5 + [3])):
            with self.assertRaisesRegex(ValueError, r"action: expected an embedding.*\(2, 3, 5\)"):
                _policy(action)
        with self.assertRaisesRegex(ValueError, "7 outputs do not divide among 6 cells"):
            _policy(spaces.Discrete(7))
        with self.assertRaisesRegex(ValueError, r"expected one embedding \(N, F\) for the critic"):
            values.StateValue(_GRID, _torso())


@suite.long
class ContractTest(absltest.TestCase):
    def test_every_runtime(self):
        action = {
            "build": spaces.MultiBinary([2, 3]),
            "flow": _CELLS,
            "mix": _CELLS,
            "top": spaces.MultiDiscrete([6, 6]),
        }
        head = {
            "flow": heads.Flow(hidden_sizes=(4,)),
            "mix": heads.Mixture(2),
            "top": heads.Ranking(),
        }
        testing.check_policy(_policy(action, head), skip=["density", "threads", "forks"])


if __name__ == "__main__":
    absltest.main()
