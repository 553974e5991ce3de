"""Recurrent, latent and smoothed policies. The contract suite covers their runtimes."""

import functools

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from tfpolicies import ActorPolicy, LatentPolicy, SmoothedPolicy, heads, networks, testing
from tools import suite

_FREE = spaces.Box(-np.inf, np.inf, (2,))
_FRAMES = {"now": _FREE, "goal": _FREE}


def setUpModule():
    keras.utils.set_random_seed(0)


def _mlp():
    return networks.MLP((8,), "tanh")


def _random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _frames(*batch_shape):
    return {"now": _random(*batch_shape, 2), "goal": _random(*batch_shape, 2, seed=1)}


def _parts(latent=_FREE, **options):
    head = heads.Gaussian(scale="global", init_scale=0.5) if latent is _FREE else None
    encoder = ActorPolicy(_FRAMES, latent, _mlp(), head, **options)
    seen = ["observation/now", "latent"]
    observed = {"observation": _FRAMES, "latent": latent}
    return encoder, ActorPolicy(observed, _FREE, _mlp(), observation_keys=seen, **options)


def _disturbed(policy):
    for seed, weight in enumerate(policy.trainable_weights):
        weight.assign_add(0.3 * _random(*weight.shape, seed=seed))
    return policy


@functools.cache
def _bottleneck():
    return _disturbed(LatentPolicy(*_parts(), prior=networks.Prior(["now"], _mlp())))


class RecurrentTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        torso = networks.Recurrent(4, "lstm", before=_mlp(), after=_mlp())
        cls.policy = _disturbed(ActorPolicy(_FREE, _FREE, torso))

    def test_unroll_is_one_loop_whatever_the_length(self):
        def ops(length):
            function = tf.function(lambda rows: self.policy.unroll(rows)[1], autograph=False)
            graph = function.get_concrete_function(tf.TensorSpec([2, length, 2])).graph
            return [op.type for op in graph.get_operations()]

        short = ops(3)
        self.assertLen([op for op in short if op.endswith("While")], 1)
        self.assertLen(ops(300), len(short))

    @parameterized.parameters([False, True] if suite.IS_LONG else [False])
    def test_gradients_cross_time_but_not_restarts_or_padding(self, jit_compile):
        @tf.function(jit_compile=jit_compile, autograph=False)
        def gradients(rows):
            with tf.GradientTape() as tape:
                tape.watch(rows)
                first, valid = [[0, 1, 0, 0]], [[1, 1, 1, 0]]
                distribution, state = self.policy.unroll(rows, first=first, valid=valid)
                loss = distribution.log_prob(tf.zeros([1, 4, 2]))[0, 2] + tf.reduce_sum(state)
            return tape.gradient(loss, [rows, *self.policy.trainable_variables])

        rows = _random(1, 4, 2)
        rows[0, 3] = np.nan
        by_row, *by_weight = gradients(rows)
        assert_array_equal(np.any(by_row[0], axis=-1), [False, True, True, False])
        self.assertTrue(all(np.isfinite(each).all() and np.any(each) for each in by_weight))

    def test_first_resets_whatever_the_state_was(self):
        rows, state = _random(2, 2), (np.full((2, 4), np.nan),) * 2
        reset = self.policy.act(rows, state, first=True, seed=0)
        assert_allclose(reset.action, self.policy.actions(rows, seed=0), atol=1e-6)

    @parameterized.parameters(np.nan, np.inf)
    def test_a_state_that_is_not_finite_is_refused(self, bad):
        state = np.zeros((2, 4)), np.array([[0, 0, 0, bad], [0, 0, 0, 0]])
        refused = functools.partial(self.assertRaisesRegex, ValueError, "state/1: expected finite")
        with suite.op_by_op():
            refused(self.policy.act, _random(2, 2), state)
            refused(self.policy.log_probs, _random(2, 2), _random(2, 2), state)
            refused(self.policy.unroll, _random(2, 3, 2), state, first=[[0, 1, 0], [1, 0, 0]])
            restarted, _ = self.policy.unroll(_random(2, 3, 2), state, first=[[1, 0, 0], [0, 0, 0]])
        self.assertTrue(np.isfinite(restarted.entropy()).all())

    def test_under_xla_such_a_state_marks_its_rows(self):
        policy = ActorPolicy(_FREE, spaces.Discrete(3), networks.Recurrent(2, after=networks.MLP()))

        @tf.function(jit_compile=True, autograph=False)
        def scores(rows, state):
            along, _ = policy.unroll(rows, state)
            return policy.act(rows[:, 0], state).log_prob, along.log_prob(
                tf.zeros([2, 3], tf.int64)
            )

        state = tf.nest.map_structure(lambda x: x + [[np.inf], [0]], policy.initial_state(2))
        step, along = scores(_random(2, 3, 2), state)
        assert_array_equal(np.isnan(step), [True, False])
        assert_array_equal(np.isnan(along), [[True] * 3, [False] * 3])

    def test_it_says_that_it_must_be_the_torso(self):
        torso = keras.Sequential([keras.layers.Dense(4), networks.Recurrent(4)])
        with self.assertRaisesRegex(ValueError, "before= and after="):
            ActorPolicy(_FREE, _FREE, torso)

    def test_initial_state(self):
        for batch, shape in ((None, (4,)), (3, (3, 4)), (tf.TensorShape([2, 3]), (2, 3, 4))):
            assert_array_equal(self.policy.initial_state(batch), np.zeros((2, *shape)))

    @parameterized.parameters(
        ((np.zeros((3, 4)),), ValueError, "state: expected a tuple of 2"),
        ({"h": 0}, TypeError, "state: expected a tuple of 2"),
        ((np.zeros((3, 5)),) * 2, ValueError, r"state/0: expected shape \(..., 4\)"),
        ((np.zeros((1, 4)),) * 2, ValueError, r"state: expected batch shape \(3,\).* got \(1,\)"),
    )
    def test_bad_state(self, state, kind, message):
        with self.assertRaisesRegex(kind, message):
            self.policy.act(_random(3, 2), state)

    @parameterized.parameters([(3,)], [(3, 0)])
    def test_unroll_needs_sequences(self, batch_shape):
        with self.assertRaisesRegex(ValueError, r"expected batch shape \(B, T\)"):
            self.policy.unroll(_random(*batch_shape, 2))


class LatentTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(suite.op_by_op())

    def test_each_row_has_its_own_timer(self):
        policy, state, infos = LatentPolicy(*_parts(), hold=3), None, []
        for time in range(7):
            step = policy.act(_frames(2), state, first=[time == 0, time in (0, 2)], seed=time)
            state, infos = step.state, [*infos, step.info]
            assert_allclose(
                step.log_prob, step.info["latent_log_prob"] + step.info["action_log_prob"]
            )
        info = tf.nest.map_structure(lambda *leaves: np.stack(leaves, 1), *infos)
        drawn = np.array([[1, 0, 0, 1, 0, 0, 1], [1, 0, 1, 0, 0, 1, 0]], bool)
        assert_array_equal(info["drawn"], drawn)
        assert_array_equal(np.diff(info["latent"], axis=1).any(axis=-1), drawn[:, 1:])
        assert_array_equal(info["latent_log_prob"] != 0, drawn)
        assert_array_equal(info["kl"] != 0, drawn)

    def test_log_prob_and_kl_to_the_standard_normal(self):
        policy, frames = _disturbed(LatentPolicy(*_parts())), _frames(3)
        step, posterior = policy.act(frames, seed=0), policy.encoder.distribution(frames)
        mean, scale, latent = posterior.loc.numpy(), posterior.scale.numpy(), step.info["latent"]
        acting = policy.decoder.log_probs({"observation": frames, "latent": latent}, step.action)
        assert_allclose(
            step.log_prob, acting + stats.norm(mean, scale).logpdf(latent).sum(-1), 1e-5
        )
        kl = (0.5 * (mean**2 + scale**2 - 1) - np.log(scale)).sum(-1)
        assert_allclose(step.info["kl"], kl, 1e-5)

    def test_a_random_latent_is_scored_only_with_its_info(self):
        policy, frames, actions = _bottleneck(), _frames(1, 3), _random(1, 3, 2)
        refused = functools.partial(self.assertRaisesRegex, ValueError, "pass it as info=")
        for each in (policy, policy.with_mode("prior"), SmoothedPolicy(policy)):
            refused(each.log_probs, frames, actions)
            refused(each.distribution(frames)[0].log_prob, actions[0])
        refused(policy.unroll(frames)[0].prob, actions)
        mean = policy.with_mode("mean")
        step = mean.act(frames, seed=0)
        assert_allclose(mean.log_probs(frames, step.action), step.log_prob, atol=1e-4)

    def test_residual_prior(self):
        policy, frames = _bottleneck(), _frames(3)
        residual, prior = policy.encoder.distribution(frames), policy.distribution(frames).prior
        assert_allclose(policy.latent_distribution(frames).loc, prior.loc + residual.loc, 1e-5)
        kl = np.sum(residual.loc**2 / (2 * residual.scale**2), axis=-1)
        assert_allclose(policy.act(frames, seed=0).info["kl"], kl, 1e-4)

    def test_modes(self):
        policy, frames = _bottleneck(), _frames(3)
        mean = policy.act(frames, seed=0, mode="mean")
        assert_allclose(mean.info["latent"], policy.latent_distribution(frames).loc, 1e-6)
        given = policy.act(frames, seed=0, latent=mean.info["latent"])
        assert_allclose(given.action, mean.action, 1e-6)
        assert_allclose(given.log_prob, mean.info["action_log_prob"], 1e-6)
        assert_allclose(
            policy.log_probs(frames, given.action, info=given.info), given.log_prob, 1e-5
        )
        with self.assertRaisesRegex(ValueError, "either a latent or mode"):
            policy.act(frames, mode="prior", latent=mean.info["latent"])
        with self.assertRaisesRegex(ValueError, r"latent: expected shape \(..., 2\)"):
            policy.act(frames, latent=np.zeros((3, 5)))

    def test_the_prior_mode_does_not_see_other_keys(self):
        policy, frames = _bottleneck(), _frames(3)
        act = functools.partial(policy.act, seed=0, mode="prior")
        step = act(frames)
        tf.nest.map_structure(assert_array_equal, act({**frames, "goal": 9 + frames["goal"]}), step)
        self.assertTrue(
            np.all(act({**frames, "now": 9 + frames["now"]}).info["latent"] != step.info["latent"])
        )

    @parameterized.parameters("action", "kl", "rescored")
    def test_gradients_reach_the_parts(self, source):
        policy, frames = _bottleneck(), _frames(3)
        stored = tf.nest.map_structure(np.asarray, policy.act(frames, seed=0))
        with tf.GradientTape() as tape:
            if source == "rescored":
                loss = policy.log_probs(frames, stored.action, info=stored.info)
            else:
                step = policy.act(frames, seed=0)
                loss = step.action if source == "action" else step.info["kl"]
        parts = [
            part.trainable_variables for part in (policy.encoder, policy.prior, policy.decoder)
        ]
        self.assertLen(policy.trainable_variables, sum(map(len, parts)))
        # The residual form's KL depends on the encoder alone.
        for found, reached in zip(tape.gradient(loss, parts), (True, *[source != "kl"] * 2)):
            sizes = [0 if each is None else np.abs(each).max() for each in found]
            self.assertTrue(min(sizes) > 1e-5 if reached else max(sizes) < 1e-5, sizes)

    def test_a_frozen_decoder_passes_gradients_and_keeps_its_statistics(self):
        encoder, decoder = _parts(normalize=True)
        decoder.trainable = False
        policy, before = LatentPolicy(encoder, decoder), decoder.get_weights()
        self.assertEqual(*([id(w) for w in each.trainable_variables] for each in (policy, encoder)))
        policy.update_normalizer(_frames(9))
        np.testing.assert_equal(decoder.get_weights(), before)
        self.assertIn(9, [weight.numpy() for weight in encoder.weights if weight.name == "count"])
        with tf.GradientTape() as tape:
            actions = policy.actions(_frames(3), seed=0)
        self.assertTrue(all(map(np.any, tape.gradient(actions, policy.trainable_variables))))

    @parameterized.parameters(
        ({"hold": 0}, ValueError, "hold"),
        ({"hold": 1.5}, ValueError, "hold"),
        ({"mode": "posterior"}, ValueError, "mode"),
        ({"prior": "normal"}, TypeError, "prior"),
    )
    def test_bad_options(self, options, kind, message):
        with self.assertRaisesRegex(kind, f"{message}: expected"):
            LatentPolicy(*_parts(), **options)

    def test_a_decoder_with_a_latent_adds_its_kl(self):
        encoder, middle = _parts()
        observed = {"observation": middle.observation_spec, "latent": _FREE}
        inner = LatentPolicy(middle, ActorPolicy(observed, _FREE, _mlp()))
        policy, frames = _disturbed(LatentPolicy(encoder, inner)), _frames(3)
        info = policy.act(frames, seed=0).info
        self.assertGreater(np.min(info["decoder"]["kl"]), 0.01)
        kl = policy.distribution(frames, info=info).prior_kl()
        assert_allclose(kl, info["kl"] + info["decoder"]["kl"], 1e-5)

    def test_a_prior_that_cannot_stand_in_for_the_posterior(self):
        encoder = ActorPolicy(_FRAMES, _FREE, _mlp(), heads.Mixture(2))
        with self.assertRaisesRegex(ValueError, "mode: the prior of a .*Mixture encoder"):
            LatentPolicy(encoder, _parts()[1], mode="prior")

    def test_parts_that_do_not_fit(self):
        encoder, decoder = _parts()
        with self.assertRaisesRegex(ValueError, "decoder: expected observation/latent"):
            LatentPolicy(encoder, _parts(spaces.Box(-1, 1, (3,)))[1])
        with self.assertRaisesRegex(ValueError, "decoder: expected it to observe"):
            LatentPolicy(encoder, encoder)
        with self.assertRaisesRegex(ValueError, "prior: it shares the encoder's scale"):
            LatentPolicy(ActorPolicy(_FRAMES, _FREE), decoder, prior=networks.Prior(["now"]))
        wider = spaces.Box(-1, 1, (3,))
        encoder = ActorPolicy(_FRAMES, wider, _mlp(), heads.Gaussian(scale="fixed"))
        with self.assertRaisesRegex(ValueError, "prior: it is in use"):
            LatentPolicy(encoder, _parts(wider)[1], prior=_bottleneck().prior)

    def test_the_decoders_mask_is_not_the_latents_because_sizes_match(self):
        observed, three = {"action_mask": spaces.MultiBinary(3)}, spaces.Discrete(3)
        decoder = ActorPolicy({"observation": observed, "latent": three}, three, _mlp())
        with self.assertRaisesRegex(ValueError, "encoder: .*mask_key=None"):
            LatentPolicy(ActorPolicy(observed, three, _mlp()), decoder)
        LatentPolicy(ActorPolicy(observed, three, _mlp(), mask_key=("action_mask",)), decoder)


class LatentEpisodeTest(parameterized.TestCase):
    @parameterized.parameters(["mean", "prior", "given"] if suite.IS_LONG else ["prior", "given"])
    def test_each_mode_rescores_and_unrolls(self, mode):
        checks = ["state", "saving"] if suite.IS_LONG else ["state"]
        testing.check_policy(_bottleneck().with_mode(mode), only=checks)

    @suite.long
    def test_a_hierarchy_of_three_with_nested_latents(self):
        keras.utils.set_random_seed(0)
        latent = {"option": spaces.Discrete(2, start=4), "target": spaces.Box(-1, 1, (1,))}
        middle = ActorPolicy({"observation": _FRAMES, "latent": _FREE}, latent, _mlp())
        manager = LatentPolicy(_parts()[0], middle, hold=4)
        policy = SmoothedPolicy(_disturbed(LatentPolicy(manager, _parts(latent)[1], hold=2)))
        testing.check_policy(policy, only=["space", "rescoring", "state"])


class SmoothedTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(suite.op_by_op())

    @parameterized.parameters((heads.Gaussian, 0.9), (heads.Gaussian, 0.0), (heads.Flow, 0.6))
    def test_marginal_and_autocorrelation(self, head, coefficient):
        action = {"move": _FREE, "tool": spaces.Discrete(2)}
        inner = ActorPolicy(_FREE, action, _mlp(), {"move": head()})
        policy, rows = SmoothedPolicy(inner, coefficient), np.zeros((8000, 2))
        restarts, steps = np.arange(8000) < 4000, []
        for time in range(4):
            state = steps[-1].state if steps else policy.initial_state(8000)
            steps.append(policy.act(rows, state, first=restarts & (time == 3), seed=time))
            self.assertGreater(stats.kstest(steps[-1].action["move"][:, 0], "norm").pvalue, 1e-3)
        assert_allclose(steps[2].log_prob, inner.log_probs(rows, steps[2].action), atol=1e-4)
        moves = np.array([step.action["move"][:, 1] for step in steps])
        tools = np.array([step.action["tool"] for step in steps])
        pairs = moves[:2], moves[1:3], moves[2:, ~restarts], moves[2:, restarts], tools[:2]
        found = [np.corrcoef(pair)[0, 1] for pair in pairs]
        assert_allclose(found, [coefficient] * 3 + [0, 0], atol=0.04)

    @parameterized.parameters(-0.1, 1.0, np.nan)
    def test_bad_coefficient(self, coefficient):
        with self.assertRaisesRegex(ValueError, r"coefficient: expected a number in \[0, 1\)"):
            SmoothedPolicy(ActorPolicy(_FREE, _FREE, _mlp()), coefficient)

    def test_nothing_to_smooth(self):
        with self.assertRaisesRegex(ValueError, "expected a Gaussian or flow head"):
            SmoothedPolicy(ActorPolicy(_FREE, spaces.Discrete(2), _mlp()))


if __name__ == "__main__":
    absltest.main()
