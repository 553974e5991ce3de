"""Policies that users write, through public names alone."""

import functools
import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from scipy import stats

import tfpolicies
from tfpolicies import distributions, heads, learners, networks, serving, testing
from tfpolicies.specs import Spec
from tools import suite

_VECTOR, _ACTION = spaces.Box(-3, 5, (3,)), spaces.Box(0, 4, (2,))
_register = keras.saving.register_keras_serializable(package="custom_test")


@_register
class Leaky(tfpolicies.Policy):
    """Acts on a running average of its observations."""

    def __init__(self, observation_space, action_space, **kwargs):
        super().__init__(**kwargs)
        self.move, self.tool = keras.layers.Dense(2), keras.layers.Dense(3)
        self.set_specs(observation_space, action_space, Spec(observation_space.shape))

    def forward(self, rows):
        def average(observation, state):
            return (0.5 * state + 0.5 * tf.tanh(observation),) * 2

        features, state = rows.scan(average, rows.observation, rows.state)
        spec = self.action_spec
        move = distributions.SquashedNormal(self.move(features), 0.5, spec=spec["move"])
        tool = distributions.Categorical(self.tool(features), spec=spec["tool"])
        return {"move": move, "tool": tool}, state


@_register
class Capped(tfpolicies.PolicyWrapper):
    def __init__(self, policy, **kwargs):
        super().__init__(policy, info_space={"proposal": policy.action_spec}, **kwargs)

    def pure_step(self, rows, noise):
        step = super().pure_step(rows, noise)
        info = {**step.info, "proposal": step.action}
        return step._replace(action=tf.minimum(step.action, 1.5), info=info)

    def pure_distribution(self, rows):
        inner, state = super().pure_distribution(rows)
        proposal = rows.info["proposal"] if rows.info else None
        return distributions.Clamped(inner, -np.inf, 1.5, proposal), state


def _actor(observation=_VECTOR, action=_ACTION, **options):
    return tfpolicies.ActorPolicy(observation, action, networks.MLP((4,)), **options)


class CustomPolicyTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    def test_a_policy_with_state_and_a_wrapper_of_a_latent_one_pass_the_contract(self):
        latent = spaces.Discrete(2)
        decoder = _actor({"observation": _VECTOR, "latent": latent})
        options = tfpolicies.LatentPolicy(_actor(action=latent), decoder, hold=2)
        leaky = Leaky(_VECTOR, spaces.Dict(move=_ACTION, tool=spaces.Discrete(3, start=1)))
        checks = {"skip": ["xla", "litert"]} if suite.IS_LONG else {"only": ["rescoring", "state"]}
        testing.check_policy({"leaky": leaky, "capped": Capped(options)}, **checks)

    def test_the_pure_step_is_the_documented_function_of_its_noise(self):
        policy = Leaky(_VECTOR, spaces.Dict(move=_ACTION, tool=spaces.Discrete(3)))
        self.assertEqual(policy.base_noise.tolist(), [True] * 2 + [False] * 6)
        noise = np.random.default_rng(0).standard_normal((1, policy.noise_size), "f")
        step = policy.pure_step(tfpolicies.Rows(tf.ones([1, 3]), tf.zeros([1, 3])), noise)
        point = policy.move(np.full((1, 3), 0.5 * np.tanh(1))) + 0.5 * noise[:, :2]
        np.testing.assert_allclose(step.action["move"], 2 + 2 * np.tanh(point), rtol=1e-5)

    def test_a_wrapper_that_changes_only_its_step_fails_the_contract(self):
        class Halved(tfpolicies.PolicyWrapper):
            def pure_step(self, rows, noise):
                step = super().pure_step(rows, noise)
                return step._replace(action=step.action / 2)

        with self.assertRaisesRegex(testing.ContractError, "(?s)'space'.*mode.*'rescoring'"):
            testing.check_policy(Halved(_actor()), only=["space", "rescoring"])
        env = testing.CountingEnv(action_space=_ACTION)
        with self.assertRaisesRegex(ValueError, "PPO cannot train.*every ratio would be wrong"):
            learners.PPO(Halved(_actor(env.observation_space)), env)

    def test_a_wrapper_may_have_layers_and_noise_of_its_own(self):
        class Noting(tfpolicies.PolicyWrapper):
            def __init__(self, policy, **kwargs):
                super().__init__(policy, info_space={"note": Spec((1,))}, extra_noise=1, **kwargs)
                self.dense = keras.layers.Dense(1)

            def pure_step(self, rows, noise):
                step, note = super().pure_step(rows, noise), self.dense(rows.observation)
                note += 0.0 if noise is None else noise[:, -1:]
                return step._replace(info={**step.info, "note": note})

        policy = Noting(_actor())
        self.assertLen(learners.clone(policy).weights, len(policy.policy.weights) + 2)
        step = policy.pure_step(tfpolicies.Rows(tf.zeros([1, 3])), tf.constant([[0.0, 0, 7]]))
        self.assertEqual((step.action.numpy().tolist(), step.info["note"]), ([[2, 2]], 7))
        if suite.IS_LONG:
            own = {"Noting": Noting}
            testing.check_policy(policy, custom_objects=own, only=["saving", "compiled"])

    def test_a_wrapper_passes_observations_on_to_the_statistics(self):
        inner = _actor(normalize=True)
        before = inner.get_weights()
        Capped(tfpolicies.SmoothedPolicy(inner)).update_normalizer([[0, 1, 2], [2, 3, 4]])
        self.assertFalse(all(map(np.array_equal, before, inner.get_weights())))

    @suite.long
    def test_a_wrapped_policy_trains_with_ratios_of_one_and_shares_its_statistics(self):
        env = testing.CountingEnv(action_space=_ACTION)
        inner = _actor(env.observation_space, normalize=True)
        policy, before = Capped(tfpolicies.SmoothedPolicy(inner)), inner.get_weights()
        settings = dict(rollout_steps=16, batch_size=16, epochs=1, xla=False)
        self.assertLess(learners.PPO(policy, env, **settings).learn(32).history[-1]["kl"], 1e-6)
        for old, new in zip(before, inner.get_weights()):
            self.assertFalse(np.array_equal(old, new))
        sac = learners.SAC(policy, env, learning_starts=0, batch_size=4).learn(8)
        self.assertLessEqual(sac.pool.last_n_batch(8)["action"].max(), 1.5)

    def test_a_policy_says_what_it_is(self):
        masked = {"x": _VECTOR, "action_mask": spaces.MultiBinary(3)}
        encoder = _actor(masked, mask_key=None)
        decoder = _actor({"observation": masked, "latent": _ACTION}, spaces.Discrete(3))
        latent = tfpolicies.LatentPolicy(encoder, decoder)
        smoothed = tfpolicies.SmoothedPolicy(latent)
        self.assertEqual(smoothed.sub_policies, (latent,))
        self.assertCountEqual(latent.sub_policies, (encoder, decoder))
        self.assertEqual(smoothed.mask_paths, {("action_mask",): ()})
        self.assertEqual(latent.with_mode("given").mask_paths, {("observation", "action_mask"): ()})
        self.assertEqual(smoothed.noise_size, 2 + 6)
        self.assertTrue(smoothed.has_memory)
        self.assertFalse(tfpolicies.SmoothedPolicy(encoder).has_memory)

    @suite.long
    def test_every_runtime_is_an_actor_that_evaluate_takes(self):
        env = testing.GoalTrackingEnv()
        policy = _actor(env.observation_space, env.action_space)
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        server = self.enter_context(testing.StandInServer(tfpolicies.export(policy, folder)))
        remote = self.enter_context(tfpolicies.RemotePolicy(server.rest_url, "policy"))
        actors = [policy, tfpolicies.CompiledPolicy(policy), serving.load_export(folder), remote]
        returns = []
        for actor in actors:
            self.assertIsInstance(actor, tfpolicies.Actor)
            returns.append(learners.evaluate(actor, env, 1)[0])
        np.testing.assert_allclose(returns, returns[0], rtol=1e-5)

    def test_mistakes_are_named(self):
        class Unfinished(tfpolicies.Policy):
            pass

        class WrongBounds(tfpolicies.Policy):
            def forward(self, rows):
                return distributions.SquashedNormal(rows.observation[:, :2], 1.0), ()

        with self.assertRaisesRegex(TypeError, "must call set_specs"):
            Unfinished().act([0.0])
        with self.assertRaisesRegex(NotImplementedError, "Unfinished must implement forward"):
            Unfinished().set_specs(_VECTOR, _ACTION)
        with self.assertRaisesRegex(ValueError, "WrongBounds.forward: expected .* the spec"):
            WrongBounds().set_specs(_VECTOR, _ACTION)
        with self.assertRaisesRegex(ValueError, "already uses the name 'proposal'"):
            Capped(Capped(_actor()))


class OwnMethodTest(parameterized.TestCase):
    @parameterized.parameters(
        ("act", "pure_step"),
        ("actions", "pure_step"),
        ("actions_and_log_probs", "pure_step"),
        ("initial_state", "pure_step"),
        ("log_probs", "pure_distribution"),
        ("distribution", "pure_distribution"),
        ("unroll", "pure_distribution"),
    )
    def test_a_method_that_runtimes_would_skip_is_refused(self, name, hook):
        own = {name: lambda self, *args, **kwargs: None}
        refused = functools.partial(self.assertRaisesRegex, TypeError, f"own `{name}`.*{hook}")
        for base in (tfpolicies.ActorPolicy, tfpolicies.PolicyWrapper, tfpolicies.LatentPolicy):
            refused(type, "Safe", (base,), own)
            refused(type, "Safe", (type("Mixin", (), own), base), {})
        decorated = type("Safe", (tfpolicies.ConstantPolicy,), {})
        refused(setattr, decorated(_VECTOR, _ACTION), name, own[name])
        setattr(decorated, name, own[name])
        refused(decorated, _VECTOR, _ACTION)

    def test_a_head_whose_distribution_would_change_when_copied_is_refused(self):
        class Doubled(distributions.SquashedNormal):
            def __init__(self, loc, scale, **options):
                super().__init__(loc, 2.0 * scale, **options)

        class Wide(heads.Gaussian):
            def distribution(self, features, temperature, mask):
                return Doubled(features[:, :2], tf.ones(2), spec=self.spec)

        with self.assertRaisesRegex(TypeError, "Doubled cannot be rebuilt"):
            _actor(head=Wide())


class ClampedTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.base = distributions.SquashedNormal([[0.0], [1.0]], 2.0, -np.inf, np.inf)
        self.high = np.float32([[0.5], [3.0]])

    def test_a_clamped_value_scores_as_its_proposal(self):
        proposal = np.float32([[1.5], [2.0]])
        clamped = distributions.Clamped(self.base, -1.0, self.high, proposal)
        draw = clamped.draw((proposal - [[0], [1]]).astype("f") / 2)
        np.testing.assert_allclose(draw.value, [[0.5], [2.0]])
        wanted = stats.norm([0, 1], 2).logpdf(proposal[:, 0])
        np.testing.assert_allclose(draw.log_prob, wanted, rtol=1e-6)
        np.testing.assert_allclose(clamped.log_prob(draw.value), wanted, rtol=1e-6)
        other = clamped.log_prob([[0.25], [3.5]])
        np.testing.assert_allclose(other, [stats.norm(0, 2).logpdf(0.25), -np.inf], rtol=1e-6)

    def test_rows_keep_their_own_limits(self):
        clamped = distributions.Clamped(self.base, -1.0, self.high)
        both = distributions.concat([clamped[::-1], clamped])
        np.testing.assert_array_equal(np.max(both.sample(200, seed=0), 0)[:, 0], [3, 0.5, 0.5, 3])
        np.testing.assert_allclose(clamped.kl_divergence(clamped[::-1]), 1 / 8, rtol=1e-6)
        with self.assertRaisesRegex(ValueError, "one floating-point array"):
            distributions.Clamped(distributions.Categorical([0.0, 0.0]), 0, 1)


if __name__ == "__main__":
    absltest.main()
