"""Windows and chunks stay within their episodes, and cloning through them imitates."""

import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import ActorPolicy, ChunkedPolicy, HistoryPolicy, heads, learners, networks
from tfpolicies.learners.cloning import cutting, noise
from tfpolicies.replay.logs import Logs
from tools import suite

_LINE = -np.inf, np.inf


def _inner(steps=2, horizon=3, head=None, width=4):
    keras.utils.set_random_seed(0)
    observed, acted = spaces.Box(*_LINE, (steps,)), spaces.Box(*_LINE, (horizon,))
    return ActorPolicy(observed, acted, networks.MLP((width,), "tanh"), head)


def _numbered(lengths, has_start=True, has_end=True, weight=None):
    """Row `i` observes `i`, and acts `-i`."""
    numbers, every = np.arange(sum(lengths)), np.ones(len(lengths), bool)
    weight = np.ones(len(numbers)) if weight is None else np.array(weight)
    rows = {"observation": numbers, "action": -numbers, "weight": weight}
    return Logs(rows, numbers, np.array(lengths), every & has_start, every & has_end)


class CuttingTest(parameterized.TestCase):
    @parameterized.parameters(True, False)
    def test_nothing_crosses_an_end(self, chunks_outside):
        inner = _inner(3, 4)
        if chunks_outside:
            policy = ChunkedPolicy(HistoryPolicy(inner, 3), 2)
        else:
            policy = HistoryPolicy(ChunkedPolicy(inner, 2), 3)
        self.assertIs(cutting.innermost(policy), inner)
        lengths = np.random.default_rng(0).integers(1, 8, 30)
        windows, chunks = [], []
        for episode in np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1]):
            before, after = np.pad(episode, (2, 0), "edge"), np.pad(episode, (0, 3), "edge")
            windows += [before[time : time + 3] for time in range(len(episode))]
            chunks += [-after[time : time + 4] for time in range(len(episode))]
        rows = cutting.cut(policy, _numbered(lengths)).rows
        np.testing.assert_array_equal(rows["observation"], windows)
        np.testing.assert_array_equal(rows["action"], chunks)
        np.testing.assert_array_equal(rows["weight"], 1)

    @parameterized.parameters(
        ({"has_start": False}, [0, 1, 1, 1, 1]),
        ({"has_end": False}, [1, 1, 1, 0, 0]),
        ({"weight": [2, 3, 4, 0, 5]}, [2, 0, 0, 0, 5]),
    )
    def test_rows_that_need_unknown_or_unwanted_steps_do_not_count(self, options, weights):
        policy = ChunkedPolicy(HistoryPolicy(_inner()))
        rows = cutting.cut(policy, _numbered([5], **options)).rows
        np.testing.assert_array_equal(rows["weight"], weights)

    def test_refusals(self):
        policy = ChunkedPolicy(HistoryPolicy(_inner()))
        logs = {"observation": np.zeros(4), "action": np.zeros(4)}
        with self.assertRaisesRegex(ValueError, "each row is an episode"):
            cutting.cut(policy, _numbered([1, 1, 1]))
        with self.assertRaisesRegex(ValueError, "chunk of 3 .*longest episode has 2 steps"):
            learners.Cloning(policy, logs | {"episode": [0, 0, 1, 1], "done": [0] * 4})
        with self.assertRaisesRegex(ValueError, "window of 3 .*longest episode has 2 steps"):
            cutting.cut(HistoryPolicy(_inner(3), 3), _numbered([2, 2], has_start=False))
        with self.assertRaisesRegex(ValueError, "cannot cut chunks through a SmoothedPolicy"):
            learners.Cloning(tfpolicies.SmoothedPolicy(policy), logs)
        chooser = ActorPolicy(spaces.Box(*_LINE, ()), spaces.Discrete(2))
        with self.assertRaisesRegex(ValueError, "noise_scale: it is for floating-point"):
            learners.Cloning(chooser, logs, noise_scale=0.1)

    def test_noise_is_in_half_widths_and_stays_in_bounds(self):
        low, high = np.float32([0, -np.inf, 0]), np.float32([200, np.inf, 1])
        policy = tfpolicies.ConstantPolicy(
            spaces.Discrete(2), {"move": spaces.Box(low, high), "tool": spaces.Discrete(3)}
        )
        actions = {"move": np.tile(np.float32([100, 7, 1]), (4000, 1)), "tool": np.ones(4000, int)}
        noisy = noise.add(policy, actions, 0.1, np.random.default_rng(0))
        np.testing.assert_allclose(noisy["move"].std(axis=0)[:2], [10, 0.1], rtol=0.05)
        self.assertEqual(noisy["move"][:, 2].max(), 1)
        np.testing.assert_array_equal(noisy["tool"], 1)

    @suite.long
    def test_a_clone_continues_a_wave_that_one_observation_does_not_tell(self):
        phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (60, 1)) + 0.7 * np.arange(60)
        logs = {
            "observation": np.sin(phases).ravel(),
            "action": np.sin(phases + 0.7).ravel(),
            "first": np.tile(np.arange(60) == 0, 60),
        }
        head = heads.Gaussian(scale="global")
        policy = ChunkedPolicy(HistoryPolicy(_inner(head=head, width=32)), play=3)
        learners.Cloning(policy, logs, noise_scale=0.5, learning_rate=3e-3).learn(1500)
        state, wave, errors = None, np.sin(1 + 0.7 * np.arange(13)), []
        for now, wanted in zip(wave, wave[1:]):
            step = policy.act(now, state, deterministic=True)
            state = step.state
            errors.append(abs(step.action - wanted))
        self.assertLess(max(errors[3:]), 0.15)  # The first chunk could not see the direction.
        spread = policy.policy.policy.distribution(wave[:2]).stddev()
        np.testing.assert_allclose(spread, 0.5, atol=0.08)


if __name__ == "__main__":
    absltest.main()
