import keras
import numpy as np
import tensorflow as tf
import tree
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import networks, values
from tfpolicies.learners.sac.batches import Sampler
from tfpolicies.learners.sac.settings import SACSettings

BOX = spaces.Box(-2, 2, (2,))
LENGTH = 4


def drawn(burn_in, n_step=1, episodes=(2, 5, 11)):
    random, pool = np.random.default_rng(0), tfpolicies.ReplayPool.for_transitions(BOX, BOX, 99)
    for steps in episodes:
        path, last = random.uniform(-2, 2, (steps + 1, 2)), np.arange(steps) == steps - 1
        rows = dict(observation=path[:-1], next_observation=path[1:], action=-path[1:])
        ends = dict(terminated=last & (steps == 5), truncated=last & (steps != 5))
        pool.add_path({**rows, **ends, "reward": random.normal(size=steps)})
    settings = SACSettings(
        batch_size=50, sequence_length=LENGTH, burn_in=burn_in, n_step=n_step, gamma=0.5, recency=0
    )
    sampler = Sampler(pool, settings, None, has_memory=True, n_step=settings.n_step)
    steps, _ = sampler.draw(1, 2, random)
    return steps, sampler.as_batch(tree.map_structure(tf.constant, steps))


class SequencesTest(parameterized.TestCase):
    @parameterized.parameters((0, "gru"), (3, "lstm"))
    def test_rows_get_the_states_of_stepping_one_at_a_time(self, burn_in, cell):
        keras.utils.set_random_seed(0)
        policy = tfpolicies.ActorPolicy(BOX, BOX, networks.Recurrent(3, cell))
        critic = values.ActionValue(BOX, BOX, networks.Recurrent(3, cell))
        for weight in policy.trainable_weights + critic.trainable_weights:
            weight.assign(keras.random.normal(weight.shape, stddev=0.7))
        steps, batch = drawn(burn_in)
        seen, asked = batch.rows["observation"], np.float32([0.5, -1])
        everywhere = np.tile(asked, (len(seen), 1))
        found = np.stack([
            batch.distribution(policy).log_prob(everywhere),
            batch.before([critic])(seen, everywhere)[0],
            batch.next_distribution(policy).log_prob(everywhere),
            batch.after([critic])(batch.successor, everywhere)[0],
        ], axis=1).reshape(-1, LENGTH, 4)  # fmt: skip
        self.assertFalse(steps["valid"].all())
        for sequence, valid in enumerate(steps["valid"]):
            own = theirs = None
            for time in np.flatnonzero(valid):
                step = tree.map_structure(lambda x, at=(sequence, time): x[at], steps)
                now, then = step["observation"], step["next_observation"]
                expected = [policy.log_probs(now, asked, own), critic(now, asked, theirs)]
                own = policy.act(now, own).state
                given = [[now]], [[step["action"]]], theirs and tuple(x[None] for x in theirs)
                theirs = tuple(x[0] for x in critic.unroll(*given)[1])
                if step["discount"]:
                    expected += [policy.log_probs(then, asked, own), critic(then, asked, theirs)]
                if time >= burn_in:
                    ours = found[sequence, time - burn_in, : len(expected)]
                    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)

    @parameterized.parameters(1, 3, 9)
    def test_returns_sum_rewards_to_the_end_of_the_window_or_the_episode(self, n_step):
        steps, batch = drawn(2, n_step)
        reward, discount, valid = (steps[name][:, 2:] for name in ("reward", "discount", "valid"))
        worth = np.random.default_rng(1).normal(size=valid.shape).astype(np.float32)
        found = batch.returns(tf.constant(worth.ravel())).numpy().reshape(valid.shape)
        for row, time in zip(*valid.nonzero()):
            last = min(time + n_step, valid[row].sum()) - 1
            expected = np.polyval(reward[row, time : last + 1][::-1], 0.5)
            expected += 0.5 ** (last - time) * discount[row, last] * worth[row, last]
            self.assertAlmostEqual(found[row, time], expected, places=5)
        self.assertAlmostEqual(np.sum(batch.rows["share"]), 50, places=3)
        np.testing.assert_array_equal(batch.rows["share"] > 0, valid.ravel())


if __name__ == "__main__":
    absltest.main()
