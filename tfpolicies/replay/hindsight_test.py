import numpy as np
import scipy.stats
from absl.testing import absltest, parameterized

from tfpolicies import Hindsight, ReplayPool
from tfpolicies.specs import Spec

GOAL = Spec((2,), np.int64)
FAR = 99


def reached(achieved, desired, info):
    return np.all(achieved == desired, axis=-1)


def pay(achieved, desired, info):
    return reached(achieved, desired, info) - 1.0


def pay_one_pair(achieved, desired, info):
    return 0.0 if list(achieved) == list(desired) else -1.0


def add(pool, start, stop, streams=2, length=6, falls=False):
    """Step `t` of an episode goes from `[episode, t]` to `[episode, t + 1]`."""
    for row in range(start, stop):
        stream, (number, time) = row % streams, divmod(row // streams, length)
        episode, is_last = number * streams + stream, time == length - 1
        before, after = (
            {"achieved_goal": [[episode, at]], "desired_goal": [[episode, FAR]]}
            for at in (time, time + 1)
        )
        rows = dict(observation=before, next_observation=after, action=[time], reward=[-1.0])
        ends = dict(terminated=[is_last and falls], truncated=[is_last and not falls])
        pool.add_samples(rows | ends, streams=[stream])


def filled(rows=24, capacity=100, **options):
    pool = ReplayPool.for_transitions(
        {"achieved_goal": GOAL, "desired_goal": GOAL}, Spec((), int), capacity
    )
    add(pool, 0, rows, **options)
    return pool


class HindsightTest(parameterized.TestCase):
    def test_future_goals_are_uniform_over_the_rest_of_the_episode_as_the_ring_wraps(self):
        pool, hindsight = filled(7, capacity=30), Hindsight(pay)
        pool.random_n_step_batch(1, 1, 0.9, hindsight=hindsight)
        add(pool, 7, 48)
        stored = pool.last_n_batch(30)
        batch = pool.random_n_step_batch(60_000, 1, 0.9, 0, hindsight=hindsight)
        np.testing.assert_equal(pool.last_n_batch(30), stored)
        (episode, time), goal = batch["observation"]["achieved_goal"].T, batch["observation"]
        goal = goal["desired_goal"]
        np.testing.assert_array_equal(batch["next_observation"]["desired_goal"], goal)
        np.testing.assert_array_equal(goal[:, 0], episode)
        np.testing.assert_array_equal(batch["reward"], (goal[:, 1] == time + 1) - 1.0)
        self.assertAlmostEqual(np.mean(goal[:, 1] != FAR), 0.8, delta=0.01)
        for step in range(5):
            found, counts = np.unique(goal[time == step, 1], return_counts=True)
            self.assertEqual(found.tolist(), [*range(step + 1, 7), FAR])
            self.assertGreater(scipy.stats.chisquare(counts[:-1]).pvalue, 0.001)

    def test_a_pool_that_is_restored_in_place_forgets_its_old_episodes(self):
        pool, stored, options = filled(), filled(streams=3), dict(hindsight=Hindsight(pay))
        pool.random_n_step_batch(1, 1, 0.9, **options)
        pool.__setstate__(stored.__getstate__())  # As `Learner.restore` does.
        np.testing.assert_equal(
            *(each.random_n_step_batch(50, 1, 0.9, 0, **options) for each in (pool, stored))
        )

    def test_the_final_goal_of_a_running_episode_is_its_newest(self):
        hindsight = Hindsight(pay, strategy="final", share=1)
        seen = filled(16).random_n_step_batch(200, 1, 0.9, 0, hindsight=hindsight)["observation"]
        goals = set(map(tuple, seen["desired_goal"].tolist()))
        self.assertEqual(goals, {(0, 6), (1, 6), (2, 2), (3, 2)})

    @parameterized.parameters((pay, 300), (pay_one_pair, 300), (pay_one_pair, 1))
    def test_several_steps_stop_at_the_new_goal(self, function, size):
        hindsight = Hindsight(function, reached, share=1)
        batch = filled().random_n_step_batch(size, 3, 0.5, 0, hindsight=hindsight)
        distance = batch["observation"]["desired_goal"][:, 1] - batch["action"]
        steps = np.minimum(distance, 3)
        np.testing.assert_array_equal(
            batch["next_observation"]["achieved_goal"][:, 1], batch["action"] + steps
        )
        expected = np.array([np.nan, 0, -1, -1.5, -1.75, -1.75, -1.75])[distance]
        np.testing.assert_array_equal(batch["reward"], expected)
        np.testing.assert_array_equal(batch["discount"], np.where(distance <= 3, 0, 0.125))

    def test_a_fall_ends_an_episode_under_any_goal_and_the_old_goal_does_not(self):
        pool = filled(falls=True)
        for ends, stays in (
            (lambda a, d, _: a[..., 1] < 0, True),
            (lambda a, d, _: d[..., 1] == FAR, False),
        ):
            hindsight = Hindsight(pay, ends, share=1)
            batch = pool.random_n_step_batch(200, 1, 0.9, 0, hindsight=hindsight)
            np.testing.assert_array_equal(batch["terminated"], (batch["action"] == 5) & stays)

    def test_a_sequence_has_one_goal_and_ends_at_it(self):
        hindsight = Hindsight(pay, reached, share=1)
        batch = filled().random_sequence_batch(100, 3, 0, burn_in=2, hindsight=hindsight)
        goal, time = batch["observation"]["desired_goal"][..., 1], batch["action"]
        np.testing.assert_array_equal(goal, goal[:, :1] + 0 * goal)
        np.testing.assert_array_equal(batch["valid"][:, 2:], (time < goal)[:, 2:])
        self.assertFalse(batch["valid"][:, 2:].all())

    def test_a_function_for_one_pair_is_not_mistaken_for_one_of_batches(self):
        def distance(achieved, desired, info):
            return -np.abs(achieved - desired).sum(axis=0)

        batch = filled().random_n_step_batch(2, 1, 0.9, 1, hindsight=Hindsight(distance, share=1))
        goal = batch["observation"]["desired_goal"][:, 1]
        np.testing.assert_array_equal(batch["reward"], batch["action"] + 1 - goal)

    def test_refusals(self):
        needs_info = Hindsight(lambda achieved, desired, info: info["cost"])
        with self.assertRaisesRegex(ValueError, "empty info.*cost"):
            filled().random_n_step_batch(8, 1, 0.9, 0, hindsight=needs_info)
        with self.assertRaisesRegex(ValueError, "strategy: expected one of"):
            Hindsight(pay, strategy="episode")
        pool = ReplayPool.for_transitions(Spec(), Spec(), 4)
        pool.add_samples(dict.fromkeys(pool.fields, [0]))
        with self.assertRaisesRegex(ValueError, "keys 'achieved_goal' and 'desired_goal'"):
            pool.random_n_step_batch(1, 1, 0.9, hindsight=Hindsight(pay))


if __name__ == "__main__":
    absltest.main()
