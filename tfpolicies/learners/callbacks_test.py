"""Callbacks, periodic evaluation, the best policy and the numbers in `info`."""

import csv
import pathlib
import random
import tempfile
from unittest import mock

import gymnasium
import hypothesis
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.environments import adapters, infos
from tfpolicies.learners import checkpoint
from tfpolicies.learners import evaluation as evaluating
from tfpolicies.runs import curve
from tfpolicies.testing import CountingEnv

MODES = list(gymnasium.vector.AutoresetMode)


def setUpModule():
    keras.utils.set_random_seed(0)


def _policy(env):
    return tfpolicies.ActorPolicy(env.observation_space, env.action_space, networks.MLP((2,)))


class Scripted(learners.Learner):
    """Logs a row in each iteration, and writes its steps into a weight."""

    def __init__(self):
        super().__init__(_policy(CountingEnv()))

    def iterate(self):
        self.steps += 1000
        weight = self.policy.trainable_variables[0]
        weight.assign(np.full(weight.shape, self.steps))
        return {"loss": 1.0}


class Paying(CountingEnv):
    """Episodes of one step, which pay the score that is listed for the learner's steps."""

    def __init__(self, learner, scores):
        super().__init__(1)
        self.learner, self.scores = learner, scores

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.scores[self.learner.steps // 1000 - 1], *rest


class Telling(CountingEnv):
    """Its info differs between the reset, the steps and the last step."""

    def reset(self, **options):
        return super().reset(**options)[0], {"depth": -1.0, "at_reset": 1}

    def step(self, action):
        *result, info = super().step(action)
        info = {"depth": float(self._time), "text": "a", "array": np.ones(2), "nan": np.nan}
        if result[2]:
            info |= {"episode": {"r": 1.0}, "=1+1": np.float32(2)}
            info |= {"is_success": np.True_, "bonus": 7} if self._length == 2 else {}
        return *result, info


class Global(CountingEnv):
    """Draws from both global generators."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation + np.float32(random.random()), np.random.rand() + action, *rest


class Idle(learners.Learner):
    def __init__(self, env):
        super().__init__(_policy(CountingEnv()), env)

    def iterate(self):
        self.collect(6)
        return {}


class Case(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.checkpoint = self.folder / "checkpoint.zip"
        self.draw = self.enter_context(mock.patch.object(curve, "draw"))  # It is slow.

    def rows(self):
        with open(self.folder / "metrics.csv") as file:
            return list(csv.DictReader(file))


class CallbacksTest(Case):
    def test_a_callback_cannot_restore(self):
        learner = Scripted().learn(1000)
        learner.save(self.checkpoint)
        with self.assertRaisesRegex(ValueError, "restore: learn is running"):
            learner.learn(1000, callbacks=[lambda own, _: own.restore(self.checkpoint)])
        self.assertEqual(learner.restore(self.checkpoint).steps, 1000)

    def test_metrics_reach_every_log_and_true_stops(self):
        def add(learner, metrics):
            metrics.update({"twice": tf.constant(2 * learner.steps), "=SUM(A1)": 1})

        seen = []
        callbacks = [add, lambda _, m: np.float32(m["twice"]) >= 4000, lambda _, m: seen.append(m)]
        learner = Scripted().learn(9000, directory=self.folder, callbacks=callbacks)
        self.assertEqual([row["twice"] for row in learner.history], [2000, 4000])
        self.assertEqual(seen, learner.history)
        self.assertEqual(checkpoint.read(self.checkpoint)["history"], learner.history)
        found = [(row["twice"], row["'=SUM(A1)"]) for row in self.rows()]
        self.assertEqual(found, [("2000", "1"), ("4000", "1")])
        (path,) = (self.folder / "tensorboard").iterdir()
        events = tf.compat.v1.train.summary_iterator(str(path))
        steps = [e.step for e in events for value in e.summary.value if value.tag == "twice"]
        self.assertEqual(steps, [1000, 2000])

    @parameterized.parameters(
        (lambda *_: 1 / 0, ZeroDivisionError, "division"),
        (lambda _, m: m.update(x=np.nan), FloatingPointError, "x is nan"),
        (lambda _, m: m.update(x=[1, 2]), ValueError, "callback <lambda>: expected one number"),
        (lambda _, m: m.update(steps=5), ValueError, "under a name other than"),
        (lambda _, m: {"x": 1}, TypeError, "True, False or None, got dict"),
        (lambda _, m: m.update({1: 5}), TypeError, "expected a string"),
    )
    def test_a_failing_callback_loses_no_training(self, callback, kind, message):
        with self.assertRaisesRegex(kind, message):
            Scripted().learn(9000, directory=self.folder, callbacks=[callback])
        saved = checkpoint.read(self.checkpoint)
        self.assertEqual((saved["steps"], len(saved["history"]), len(self.rows())), (1000, 1, 1))

    def test_bad_callbacks_are_refused_before_training(self):
        env = CountingEnv()
        learner, other = Idle([CountingEnv(), env]), learners.Evaluation(CountingEnv())
        for callbacks, message in [
            (other, "expected a list"),
            ([3], "callbacks/0: expected a function"),
            ([other, lambda metrics: None], r"callbacks/1: .* got one of \(metrics\)"),
            ([learners.Evaluation], "make an instance"),
            ([mock.Mock(["get_state"])], "both get_state and set_state"),
            ([learners.Evaluation(gymnasium.wrappers.TimeLimit(env, 9))], "also used for training"),
            ([learners.Evaluation(gymnasium.make("CartPole-v1"))], "observation space"),
        ]:
            with self.assertRaisesRegex((TypeError, ValueError), message):
                learner.learn(6, callbacks=callbacks)
        self.assertEqual(learner.steps, 0)
        for options in ({"every": 0}, {"episodes": 1.5}, {"stop_at": "1"}, {"stop_at": np.nan}):
            with self.assertRaisesRegex((TypeError, ValueError), f"{min(options)}: expected"):
                learners.Evaluation(env, **options)
        with self.assertRaisesRegex(TypeError, "one environment"):
            learners.Evaluation([CountingEnv()])

    def test_a_callback_s_state_is_in_the_checkpoint_and_its_metric_on_the_curve(self):
        class Multiplier:
            value = np.ones(2)

            def __call__(self, learner, metrics):
                self.value = 2 * self.value
                metrics["multiplier"] = self.value[0]

            def get_state(self):
                return {"value": self.value}

            def set_state(self, state):
                self.value = state["value"]

        Scripted().learn(2000, directory=self.folder, callbacks=[Multiplier()])
        learner, callback = Scripted().restore(self.checkpoint), Multiplier()
        learner.learn(1000, callbacks=[callback])
        callback.value = np.full(2, 5.0)  # A change between two calls stays.
        learner.learn(1000, callbacks=[callback])
        self.assertEqual([row["multiplier"] for row in learner.history], [2, 4, 8, 10])
        self.assertEqual(self.draw.call_args.args[-1], ["multiplier"])

    def test_a_state_that_cannot_be_stored_loses_no_training(self):
        class Spoiling:
            def __init__(self):
                self.seen = []

            def __call__(self, learner, metrics):
                self.seen.append({1, 2})

            def get_state(self):
                return self.seen

            set_state = get_state

        with self.assertRaisesRegex(TypeError, "Spoiling.get_state: .* got set"):
            Scripted().learn(2000, directory=self.folder, callbacks=[Spoiling()])
        self.assertEqual(Scripted().restore(self.checkpoint).steps, 1000)

    def test_the_curve_is_drawn_at_checkpoints(self):
        Scripted().learn(3000, directory=self.folder, checkpoint_seconds=0)
        self.assertEqual(self.draw.call_count, 3)


class EvaluationTest(Case):
    def run_on(self, steps, scores, *others, every=1000, **options):
        """As a new process would."""
        learner = Scripted()
        if self.checkpoint.exists():
            learner.restore(self.checkpoint)
        evaluation = learners.Evaluation(Paying(learner, scores), every, 1, **options)
        return learner.learn(steps, directory=self.folder, callbacks=[evaluation, *others])

    def best_steps(self):
        policy = tfpolicies.load(self.folder / "best.keras")
        return policy.trainable_variables[0].numpy().flat[0]

    def test_the_schedule_the_best_and_the_stop_survive_resumes(self):
        scores = [0, 5, 3, 4, 0, 9, 0, 1]
        self.run_on(3000, scores, every=2000, stop_at=9)
        self.run_on(9000, scores, lambda _, m: m["steps"] == 5000, every=2000, stop_at=9)
        self.assertEqual(self.best_steps(), 2000)
        for _ in range(2):
            self.assertEqual(self.run_on(9000, scores, every=2000, stop_at=9).steps, 6000)
        self.assertEqual(self.best_steps(), 6000)
        self.assertEqual([row["eval_return"] for row in self.rows()], ["", *"53409"])

    def test_a_rollback_does_not_replace_a_better_policy(self):
        self.run_on(1000, [1])
        backup = self.checkpoint.read_bytes()
        self.run_on(1000, [1, 5])
        self.checkpoint.write_bytes(backup)
        self.run_on(2000, [1, 2, 3])
        self.assertEqual(self.best_steps(), 2000)
        self.checkpoint.unlink()
        self.assertRaisesRegex(FileExistsError, "its trained best.keras", self.run_on, 1000, [9])

    def test_a_score_of_one_s_own_chooses_the_best_and_may_rule_a_policy_out(self):
        score = lambda played: -np.inf if played["return"][0] > 8 else played["return"][0] % 5
        history = self.run_on(3000, [9, 4, 6], score=score).history
        self.assertEqual([row.get("eval_score") for row in history], [None, 4, 1])
        self.assertEqual(self.best_steps(), 2000)

    def test_a_policy_that_comes_trained_is_scored_at_the_start(self):
        learner = Scripted()
        weight = learner.policy.trainable_variables[0]
        weight.assign(np.zeros(weight.shape))
        evaluation = learners.Evaluation(Paying(learner, [1, 7]), 1000, 1)
        history = learner.learn(1000, directory=self.folder, callbacks=[evaluation]).history
        self.assertEqual(
            [(row["steps"], row["eval_return"]) for row in history], [(0, 7), (1000, 1)]
        )
        self.assertEqual(self.best_steps(), 0)

    def test_one_episode_with_a_nan_reward_rules_a_policy_out_and_training_goes_on(self):
        learner, paid = Scripted(), mock.MagicMock()
        paid.__getitem__.side_effect = [1, 1, 9, np.nan, 2, 2]
        evaluation = learners.Evaluation(Paying(learner, paid), 1000, 2, stop_at=5)
        history = learner.learn(3000, directory=self.folder, callbacks=[evaluation]).history
        self.assertEqual([row.get("eval_broken_episodes") for row in history], [None, 1, None])
        self.assertEqual(self.best_steps(), 3000)

    def test_a_second_evaluation_is_refused(self):
        with self.assertRaisesRegex(ValueError, "at most one"):
            self.run_on(1000, [1], learners.Evaluation(CountingEnv(), 1000, 1))

    def test_training_is_the_same_bit_for_bit_and_scores_are_those_of_the_weights(self):
        env, results = Global(), []
        learner = learners.PPO(_policy(env), env, rollout_steps=16, epochs=1, xla=False)
        learner.save(self.checkpoint)
        for callbacks in ([], [learners.Evaluation(Global(), every=16, episodes=2)]):
            learner.restore(self.checkpoint)
            random.seed(1)
            np.random.seed(1)
            with mock.patch.object(
                evaluating, "TrainingActor", wraps=evaluating.TrainingActor
            ) as new:
                results.append(learner.learn(48, callbacks=callbacks).policy.get_weights())
        np.testing.assert_equal(*results)
        self.assertEqual((new.call_count, len(learner.history)), (1, 3))

    def test_it_acts_with_the_latest_weights_in_a_task_without_an_end(self):
        class Endless(CountingEnv):
            def step(self, action):
                return super().step(action)[0], float(action), False, False, {}

        def prefer(learner, metrics):
            bias = learner.policy.trainable_variables[-1]
            bias.assign(1e9 * np.eye(2)[metrics["steps"] // 1000 % 2])

        evaluation = learners.Evaluation(Endless(), 1000, 2, max_steps=5)
        history = Scripted().learn(3000, callbacks=[prefer, evaluation]).history
        found = [(row["eval_return"], row["eval_length"]) for row in history]
        self.assertEqual(found, [(5, 5), (0, 5), (5, 5)])

    def test_running_statistics_are_lent_and_left_as_they_were(self):
        env, other = (gymnasium.wrappers.NormalizeReward(CountingEnv()) for _ in range(2))
        learner, counts = Idle(env), []
        evaluation = learners.Evaluation(other, episodes=1)
        for _ in range(2):
            learner.learn(6, callbacks=[evaluation])
            counts.append((round(env.return_rms.count), round(other.return_rms.count)))
            other.return_rms = env.return_rms
        self.assertEqual(counts, [(6, 9), (12, 12)])  # An episode has 3 steps.

    def test_play_episodes_tells_lengths_and_successes(self):
        env = Telling()
        actor = tfpolicies.CompiledPolicy(_policy(env))
        self.assertCountEqual(learners.play_episodes(actor, env, 1), ["return", "length", "info"])
        played = learners.play_episodes(
            actor, env, 3, on_step=lambda episode: setattr(env, "_length", episode + 1)
        )
        expected = {"return": [1, 2, 3], "length": [1, 2, 3], "is_success": [False, True, False]}
        self.assertEqual({name: played[name].tolist() for name in expected}, expected)
        self.assertEqual(played.batch_shape, (3,))


class InfoTest(Case):
    @parameterized.product(mode=[None, *MODES], as_list=[False, True])
    def test_the_last_step_is_read_in_every_kind_of_environment(self, mode, as_list):
        makers = [lambda: Telling(2), lambda: Telling(3)]
        if mode is None:
            env = [make() for make in makers] if as_list else makers[0]()
        else:
            env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
            env = gymnasium.wrappers.vector.DictInfoToList(env) if as_list else env
        adapter = adapters.adapt(env)
        adapter.reset(0)
        for _ in range(3):
            adapter.step(np.zeros(adapter.batch_shape, np.int64))
        expected = [{"depth": 2, "=1+1": 2, "is_success": 1, "bonus": 7}, {"depth": 3, "=1+1": 2}]
        self.assertEqual(adapter.take_endings(), expected[: 2 if adapter.batch_shape else 1])

    def test_means_survive_a_checkpoint_between_rows(self):
        def make():
            makers, mode = [lambda: Telling(2), lambda: Telling(3)], "SameStep"
            return Idle(gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode))

        first = make()
        first.collect(2)
        first.save(self.checkpoint)
        (row,) = make().restore(self.checkpoint).learn(1, directory=self.folder).history
        expected = {"success_rate": 4 / 6, "info/depth": 14 / 6, "info/=1+1": 2, "info/bonus": 7}
        self.assertEqual(list(row.items())[5:], list(expected.items()))
        self.assertEqual(self.rows()[0]["info/bonus"], "7")

    @hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=50)
    @hypothesis.given(
        strategies.lists(
            strategies.dictionaries(strategies.sampled_from("abc"), strategies.floats(width=32))
        )
    )
    def test_means_are_over_the_finite_values(self, episodes):
        means = infos.Means()
        means.add(map(infos.numbers, episodes))
        found = means.take()
        for name in "abc":
            values = [each[name] for each in episodes if np.isfinite(each.get(name, np.nan))]
            self.assertEqual(f"info/{name}" in found, bool(values))
            if values:
                slack = 1e-12 * np.abs(values).max()
                np.testing.assert_allclose(found[f"info/{name}"], np.mean(values), atol=slack)
        self.assertEmpty(means.take())

    def test_the_names_are_bounded_over_a_whole_run(self):
        means, names = infos.Means(), set()
        for index in range(100):
            means.add([{f"level {index}": 1.0, "is_success": 1.0}])
            names |= means.take().keys()
        self.assertLen(names, 33)


class CurveTest(absltest.TestCase):
    def test_panels_follow_the_history(self):
        from matplotlib.figure import Figure

        row = {
            "steps": 9,
            "return": 1,
            "eval_return": 2,
            "eval_success_rate": 1,
            "kl": 3,
            "cost": 7,
        }
        row |= {"$_loss$": 4, "entropy": 5, "info/loss": 6}
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "curve.png")
        with mock.patch.object(
            Figure, "savefig", autospec=True, side_effect=Figure.savefig
        ) as save:
            curve.draw(
                [row], path, curve.Labels("PPO on Task-v0", "steps"), ["cost", "eval_return"]
            )
        figure = save.call_args.args[0]
        shown = {a.get_title(): [line.get_ydata()[0] for line in a.lines] for a in figure.axes}
        expected = {"mean return": [1, 2], "success rate": [1], "$ loss$": [4], "entropy": [5]}
        expected |= {"KL of an update": [3], "cost": [7]}
        self.assertEqual((figure.get_suptitle(), shown), ("PPO on Task-v0", expected))
        self.assertStartsWith(path.read_bytes(), b"\x89PNG")


if __name__ == "__main__":
    absltest.main()
