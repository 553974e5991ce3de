"""A policy that declares part of the observation, and a critic that sees all of it."""

import functools
import tempfile

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import ActorPolicy, learners, networks, serving, values
from tools import suite

_NUMBER = spaces.Box(-1, 1, (1,))
_SEEN = spaces.Dict(arm=spaces.Dict(cue=_NUMBER))
_WHOLE = spaces.Dict(arm=spaces.Dict(cue=_NUMBER, load=_NUMBER), secret=_NUMBER)
_SHORT = {
    "ppo": {"rollout_steps": 16, "epochs": 1},
    "trpo": {"rollout_steps": 16, "epochs": 1},
    "sac": {"rollout_steps": 8, "updates": 1, "learning_starts": 0, "batch_size": 8},
}


class _Secret(gymnasium.Env):
    """One step, which pays five times the secret, less the action's distance from the cue."""

    observation_space, action_space = _WHOLE, _NUMBER

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cue, load, secret = self.np_random.uniform(-0.8, 0.8, (3, 1)).astype(np.float32)
        self.now = {"arm": {"cue": cue, "load": load}, "secret": secret}
        return self.now, {}

    def step(self, action):
        reward = 5 * self.now["secret"][0] - abs(action[0] - self.now["arm"]["cue"][0])
        return self.now, reward, True, False, {}


def _policy(torso=None, observed=_SEEN):
    keras.utils.set_random_seed(0)
    return ActorPolicy(observed, _NUMBER, torso or networks.MLP((16,), "tanh"))


def _make(algo, policy, **options):
    kind = getattr(learners, algo.upper())
    return kind(policy, _Secret(), xla=False, **_SHORT[algo], **options)


def _critic_of(learner):
    return learner.critics[0] if isinstance(learner, learners.SAC) else learner.critic


class PrivilegedTest(parameterized.TestCase):
    def test_rollouts_are_whole_and_the_policy_acts_on_its_part(self):
        policy = _policy()
        rollout = learners.Collector(policy, [_Secret(), _Secret()], 0).collect(3)
        self.assertEqual(rollout["next_observation"]["secret"].shape, (3, 2, 1))
        seen = {"arm": {"cue": rollout["observation"]["arm"]["cue"]}}
        scores = policy.log_probs(seen, rollout["action"], info=rollout["info"])
        np.testing.assert_allclose(scores, rollout["log_prob"], atol=1e-5)

    @parameterized.parameters(suite.cases(["ppo"], ["trpo", "sac"]))
    def test_the_default_critic_sees_all(self, algo):
        policy = _policy()
        before = policy.trainable_weights[0].numpy()
        learner = _make(algo, policy).learn(16)
        self.assertEqual(_critic_of(learner).observation_spec, tfpolicies.specs.from_space(_WHOLE))
        self.assertFalse(np.array_equal(before, policy.trainable_weights[0].numpy()))

    @suite.long
    @parameterized.parameters("ppo", "sac")
    def test_with_memory_a_resume_is_exact(self, algo):
        def make():
            return _make(algo, _policy(networks.Recurrent(4)))

        path = f"{self.enter_context(tempfile.TemporaryDirectory())}/checkpoint.zip"
        whole = make().learn(16)
        whole.save(path)
        resumed = make().restore(path).learn(16)
        np.testing.assert_equal(resumed.policy.get_weights(), whole.learn(16).policy.get_weights())

    @suite.long
    @parameterized.parameters(("ppo", 20_000), ("trpo", 30_000), ("sac", 2500))
    def test_the_critic_learns_the_secret_and_the_export_never_asks_for_it(self, algo, steps):
        learner = learners.for_env(_Secret(), steps, algo, policy=_policy())
        learner.learn(steps, callbacks=[learners.Evaluation(_Secret(), steps, 2)])
        secret, zeros = np.float32([[-0.5], [0.5]]), np.zeros((2, 1), np.float32)
        observed = {"arm": {"cue": zeros, "load": zeros}, "secret": secret}
        low, high = _critic_of(learner)(observed, *[zeros] * (algo == "sac")).numpy()
        self.assertGreater(high - low, 0.5)  # Rewards are scaled by their deviation, about 2.3.

        base = self.enter_context(tempfile.TemporaryDirectory())
        tfpolicies.export(learner.policy, base)
        with serving.load_export(base) as export:
            self.assertEqual(export.observation_spec, tfpolicies.specs.from_space(_SEEN))
            np.testing.assert_allclose(
                export.actions({"arm": {"cue": secret}}, deterministic=True), secret, atol=0.2
            )
            play = functools.partial(learners.evaluate, env=_Secret(), episodes=5)
            np.testing.assert_allclose(play(export), play(learner.policy), atol=1e-4)

    @suite.long
    def test_a_critic_of_your_own_may_see_all_or_what_the_policy_does(self):
        for make in (values.SharedValue, lambda _: values.StateValue(_WHOLE)):
            policy = _policy()
            critic = make(policy)
            before = critic.trainable_weights[-1].numpy()
            _make("ppo", policy, critic=critic).learn(16)
            self.assertFalse(np.array_equal(before, critic.trainable_weights[-1].numpy()))

    def test_a_student_clones_logs_with_more_leaves_as_it_does_its_own(self):
        logs = learners.Collector(_policy(observed=_WHOLE), _Secret(), 0).collect(8)
        logs = tfpolicies.TensorDict.from_nest(logs).select("observation", "action")[:, 0]
        own = {
            "observation": {"arm": {"cue": logs["observation/arm/cue"]}},
            "action": logs["action"],
        }
        students = [learners.Cloning(_policy(), x, xla=False).learn(2).policy for x in (logs, own)]
        np.testing.assert_equal(*(each.get_weights() for each in students))

    def test_refusals(self):
        for observed in (spaces.Dict(other=_NUMBER), spaces.Dict(secret=spaces.Box(0, 1, (2,)))):
            with self.assertRaisesRegex(ValueError, "The policy's observation space is"):
                learners.Collector(_policy(observed=observed), _Secret())
        with self.assertRaisesRegex(ValueError, "critic: expected it to observe"):
            _make("ppo", _policy(), critic=values.StateValue(spaces.Dict(secret=_NUMBER)))

    def test_a_policy_may_not_leave_out_the_mask(self):
        env = learners.ActionMaskWrapper(gymnasium.make("Taxi-v4"))
        seen = {key: part for key, part in env.observation_space.items() if key != "action_mask"}
        policy = tfpolicies.UniformPolicy(seen, env.action_space)
        for use in (learners.Collector, learners.evaluate):
            with self.assertRaisesRegex(ValueError, "would take illegal actions"):
                use(policy, env)

    def test_nor_a_nested_mask_or_a_part_of_one(self):
        flags, choice = spaces.MultiBinary(2), spaces.Discrete(2)
        env = gymnasium.Env()
        env.action_space = spaces.Dict(a=choice, b=choice)
        masks = spaces.Dict(action_mask=spaces.Dict(a=flags, b=flags), x=_NUMBER)
        for whole, seen, left_out in (
            (masks, {"action_mask": {"a": flags}, "x": _NUMBER}, "action_mask/b"),
            (spaces.Dict(own=masks), {"own": {"x": _NUMBER}}, "own/action_mask/a"),
        ):
            env.observation_space, env.reset = whole, lambda seed, x=whole: (x.sample(), {})
            for use in (learners.Collector, learners.evaluate):
                with self.assertRaisesRegex(ValueError, f"'{left_out}'.*illegal actions"):
                    use(tfpolicies.UniformPolicy(seen, env.action_space), env)

    def test_indices_pick_from_a_tuple(self):
        env = gymnasium.make("Blackjack-v1")
        sticks = tfpolicies.ConstantPolicy({0: env.observation_space[0]}, env.action_space, 0)
        rollout = learners.Collector(sticks, env, 0).collect(2)
        self.assertLen(rollout["observation"], 3)
        self.assertLen(learners.evaluate(sticks, env, 2), 2)


if __name__ == "__main__":
    absltest.main()
