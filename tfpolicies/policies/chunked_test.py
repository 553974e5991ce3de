"""Chunks are played in turn, and count once. The contract suite covers the runtimes."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import stats

from tfpolicies import ActorPolicy, ChunkedPolicy, LatentPolicy, heads, networks

_VECTOR = spaces.Box(-1, 1, (3,))
_CHUNK = spaces.Box(-np.inf, np.inf, (4, 2))


def _inner(observed=_VECTOR, action=_CHUNK, head=None):
    keras.utils.set_random_seed(0)
    policy = ActorPolicy(observed, action, networks.MLP((8,), "tanh"), head)
    for weight in policy.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    return policy


class ChunkedPolicyTest(parameterized.TestCase):
    @parameterized.parameters(1, 3, None)
    def test_it_plays_what_its_policy_drew(self, play):
        inner, random = _inner(), np.random.default_rng(0)
        policy, state, queues = ChunkedPolicy(inner, play), None, [[] for _ in range(4)]
        for time in range(12):
            now, first = random.normal(size=(4, 3)), random.random(4) < 0.15
            step = policy.act(now, state, first=first, seed=time)
            chunks, normal = inner.actions(now, seed=time).numpy(), inner.distribution(now)
            densities = stats.norm(normal.mean(), normal.stddev()).logpdf(chunks).sum(axis=(1, 2))
            drawn = first | [not queue for queue in queues]
            for row in np.flatnonzero(drawn):
                queues[row] = list(chunks[row, :play])
            assert_allclose(step.action, [queue.pop(0) for queue in queues], atol=1e-6)
            assert_allclose(step.log_prob, drawn * densities, atol=1e-4)
            np.testing.assert_array_equal(step.info["drawn"], drawn)
            state = step.state

    def test_an_episode_has_the_gradient_and_the_entropy_of_its_chunks(self):
        inner = _inner()
        policy, state, steps = ChunkedPolicy(inner, 2), None, []
        observations = np.random.default_rng(0).normal(size=(1, 5, 3))
        for time in range(5):
            steps.append(policy.act(observations[:, time], state, seed=time))
            state = steps[-1].state
        stored = tf.nest.map_structure(lambda *each: np.stack(each, axis=1), *steps)
        with tf.GradientTape(persistent=True) as tape:
            whole, _ = policy.unroll(observations, info=stored.info)
            chunks = inner.distribution(observations[:, ::2])
            scores = whole.log_prob(stored.action), chunks.log_prob(stored.info["chunk"][:, ::2])
        for got, wanted in zip(*(tape.gradient(x, inner.trainable_weights) for x in scores)):
            assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
        assert_allclose(np.sum(whole.entropy()), np.sum(chunks.entropy()), rtol=1e-5)
        self.assertEqual(np.max(whole.log_prob(stored.action + 1)), -np.inf)

    def test_only_a_random_chunk_needs_its_info(self):
        policy, now = ChunkedPolicy(_inner()), np.zeros(3)
        with self.assertRaisesRegex(ValueError, "Store the step's info"):
            policy.log_probs(now, np.zeros(2))
        policy = ChunkedPolicy(_inner(head=heads.Deterministic()))
        self.assertEqual(policy.log_probs(now, policy.actions(now)), 0)

    def test_refusals(self):
        masked = {"x": _VECTOR, "action_mask": spaces.MultiBinary([2, 3])}
        for message, inner, play in [
            ("play: expected at most the policy's 4 actions, got 5", _inner(), 5),
            (r"to act \[horizon, ...\]", _inner(action=spaces.Discrete(3)), 1),
            (r"action/1 to be \[4, ...\]", _inner(action=(_CHUNK, _VECTOR)), 1),
            ("outlive its masks", _inner(masked, spaces.MultiDiscrete([3, 3])), 1),
            ("a chunk of its own", ChunkedPolicy(_inner()), 1),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                ChunkedPolicy(inner, play)

    def test_a_ranking_of_entities_is_refused_also_with_spare_items(self):
        units = {"features": spaces.Box(-1, 1, (3, 2)), "valid": spaces.MultiBinary(3)}
        action, reader = spaces.MultiDiscrete([5, 5]), {"units": networks.SetEncoder(4)}
        inner = ActorPolicy({"units": units}, action, head=heads.Ranking(), preprocessors=reader)
        with self.assertRaisesRegex(ValueError, "the entities that it chooses among"):
            ChunkedPolicy(inner)

    def test_an_encoder_must_not_draw_between_two_latents(self):
        latent = spaces.Box(-np.inf, np.inf, (2,))
        observed = {"observation": _VECTOR, "latent": latent}
        decoder = _inner(observed, latent)
        options = LatentPolicy(_inner(action=latent), decoder, hold=2)
        for encoder in (ChunkedPolicy(_inner(), play=2), options):
            for hold in (1, 2, 4):
                LatentPolicy(encoder, decoder, hold)
            with self.assertRaisesRegex(ValueError, "draws every 2 steps.*multiple of hold=3"):
                LatentPolicy(encoder, decoder, hold=3)
        remembering = ActorPolicy(observed, latent, networks.Recurrent(2))
        with self.assertRaisesRegex(ValueError, "multiple of hold=2"):
            LatentPolicy(LatentPolicy(options.encoder, remembering), decoder, hold=2)


if __name__ == "__main__":
    absltest.main()
