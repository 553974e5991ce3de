"""A window holds its episode's last observations. The contract suite covers the runtimes."""

import collections

import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose

from tfpolicies import ActorPolicy, HistoryPolicy, networks

_ACTION = spaces.Box(-1, 1, (2,))


def _inner(observed, action=_ACTION, **options):
    keras.utils.set_random_seed(0)
    policy = ActorPolicy(observed, action, networks.MLP((8,), "tanh"), **options)
    for weight in policy.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    return policy


class HistoryPolicyTest(parameterized.TestCase):
    @parameterized.parameters(1, 3)
    def test_it_acts_as_its_policy_does_on_a_deque(self, steps):
        inner = _inner({"x": spaces.Box(-1, 1, (steps, 2)), "goal": spaces.Box(-1, 1, (3,))})
        policy, random = HistoryPolicy(inner, steps, keys=["x"]), np.random.default_rng(0)
        state, recent = None, [collections.deque(maxlen=steps) for _ in range(4)]
        for time in range(12):
            # An observation may leave its bounds, and must be remembered as it was.
            now = {"x": random.normal(0, 2, (4, 2)), "goal": random.normal(size=(4, 3))}
            first = random.random(4) < 0.2
            for window, x, is_first in zip(recent, now["x"], first):
                window.extend([x] * (steps if is_first or not time else 1))
            step = policy.act(now, state, first=first, seed=time)
            wanted = inner.act({**now, "x": np.array(recent)}, seed=time)
            assert_allclose(step.action, wanted.action, atol=1e-6)
            assert_allclose(step.log_prob, wanted.log_prob, atol=1e-5)
            state = step.state

    def test_masks_and_bounds_are_those_of_the_present_step(self):
        now = {
            "action_mask": {"tool": spaces.MultiBinary(2)},
            "limits": {"move": spaces.Box(-1, 1, (2, 2))},
        }
        action = {"move": _ACTION, "tool": spaces.Discrete(2)}
        inner = _inner({"x": spaces.Box(-1, 1, (2, 3)), **now}, action, bounds_key="limits")
        policy, state = HistoryPolicy(inner), None
        for tool in (0, 1):
            limits = np.full((2, 2), tool / 2)
            shown = {"action_mask": {"tool": np.eye(2)[tool]}, "limits": {"move": limits}}
            action, _, state, _ = policy.act({"x": np.zeros(3), **shown}, state)
            self.assertEqual(action["tool"], tool)
            assert_allclose(action["move"], tool / 2)
        with self.assertRaisesRegex(ValueError, "neither masks nor bounds.*action_mask/tool"):
            HistoryPolicy(inner, keys=["x", "action_mask"])

    def test_single_observations_feed_the_statistics_of_every_step(self):
        fed, wanted = (_inner(spaces.Box(-np.inf, np.inf, (2, 3))) for _ in range(2))
        rows = np.random.default_rng(0).normal([300, 0, -5], [50, 1, 0.1], (5, 8, 3))
        HistoryPolicy(fed).update_normalizer(rows)
        wanted.update_normalizer(np.stack([rows, rows], axis=2))
        np.testing.assert_equal(fed.get_weights(), wanted.get_weights())
        with self.assertRaisesRegex(ValueError, r"expected shape \(..., 3\), got \(5, 4\)"):
            HistoryPolicy(fed).update_normalizer(np.zeros((5, 4)))

    @parameterized.parameters(
        (spaces.Box(-1, 1, (3, 2)), {}, r"its observation to be \[2, ...\], got \(3, 2\)"),
        (spaces.MultiDiscrete([2, 3]), {}, "the same bounds at each step of observation"),
        (spaces.Box(-1, 1, (2,)), {"steps": 0}, "steps"),
        ({"x": spaces.Box(-1, 1, (2,))}, {"keys": ["y"]}, "keys: 'y' is not in the observation"),
        ({"x": spaces.Box(-1, 1, (2,))}, {"keys": []}, "keys: expected one or more leaves"),
    )
    def test_refusals(self, observed, options, message):
        with self.assertRaisesRegex(ValueError, message):
            HistoryPolicy(_inner(observed), **options)


if __name__ == "__main__":
    absltest.main()
