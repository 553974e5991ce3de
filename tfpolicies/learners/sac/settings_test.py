import pathlib
import tempfile
from unittest import mock

import gymnasium
import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from tensorflow.python.eager import context

import tfpolicies
from tfpolicies import learners, networks, values
from tfpolicies.runtimes.litert import converter
from tools import suite

ONE, CHOICE = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
EVERYTHING = dict(
    actor_delay=2, weight_decay=0.1, recency=1.0, normalize_rewards=True, n_step=2,
    dynamics_cost=0.5, target_pessimism=0.5, actor_pessimism=0.0,
)  # fmt: skip


def on_one_row(**settings):
    """Discrete actions need no noise, so with one row to replay every batch is the same."""
    keras.utils.set_random_seed(0)
    pool = tfpolicies.ReplayPool.for_transitions(ONE, CHOICE, 1)
    row = dict(observation=[[0.0]], next_observation=[[0.0]], action=[1], reward=[2.0])
    pool.add_samples({**row, "terminated": [False], "truncated": [False]})
    policy = tfpolicies.ActorPolicy(ONE, CHOICE, networks.MLP(()), normalize=False)
    critic = values.DiscreteActionValues(ONE, CHOICE, networks.MLP(()), normalize=False)
    settings = suite.PLAIN_SAC | {"batch_size": 2, "learning_rate": 0.1, "xla": False, **settings}
    return learners.SAC(policy, pool=pool, critic=critic, **settings)


def on_pendulum(kind=learners.SAC, unit=1.0, **settings):
    keras.utils.set_random_seed(0)
    env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda r: r * unit)
    both = env.observation_space, env.action_space
    policy = tfpolicies.ActorPolicy(*both, networks.MLP((3,), rms_norm=True), normalize=True)
    critic = values.ActionValue(*both, networks.MLP((3,), rms_norm=True), normalize=True)
    settings = suite.PLAIN_SAC | {
        "learning_rate": 1e-2,
        "batch_size": 4,
        "learning_starts": 2,
        "capacity": 16,
        "xla": False,
        **settings,
    }
    return kind(policy, env, critic=critic, **settings)


def variables(learner):
    groups = learner.checkpoint_variables()
    return np.concatenate([np.ravel(each) for name in sorted(groups) for each in groups[name]])


class SettingsTest(parameterized.TestCase):
    def test_a_round_in_one_loop_equals_its_updates_one_by_one(self):
        looped, single = on_one_row(updates=6, actor_delay=2, xla=True), on_one_row(actor_delay=2)
        for learner, steps in ((looped, 2), (single, 12)):
            # From equal logits the first gradient would be rounding noise, which Adam magnifies.
            learner.policy.trainable_variables[-1].assign([1.0, 0.0])
            learner.learn(steps)
        np.testing.assert_allclose(variables(looped), variables(single), atol=1e-5)
        for name in ("critic_loss", "actor_loss", "entropy", "temperature"):
            self.assertAlmostEqual(looped.history[-1][name], single.history[-1][name], places=4)

    def test_the_optimised_graph_still_reads_the_temperature_before_it_changes(self):
        learner = on_one_row()
        context.enable_run_metadata()
        self.addCleanup(context.disable_run_metadata)
        learner.iterate()
        run = [
            each.post_optimization_graph for each in context.export_run_metadata().function_graphs
        ]
        nodes = {node.name: node for node in max(run, key=lambda graph: len(graph.node)).node}
        read = nodes[nodes["Exp"].input[0]]
        (write,) = (x for x in nodes.values() if "Assign" in x.op and x.input[0] == read.input[0])
        before, waiting = set(), [write.name]
        while waiting:
            inputs = {name.lstrip("^").partition(":")[0] for name in nodes[waiting.pop()].input}
            waiting += inputs - before
            before |= inputs
        self.assertIn(read.name, before)

    def test_the_delay_counts_across_rounds(self):
        learner, moves = on_one_row(updates=2, actor_delay=3), []
        for _ in range(6):
            before = learner.temperature
            moves.append(learner.learn(1).temperature != before)
        self.assertEqual(moves, [True, True, False] * 2)

    def test_pessimism_moves_from_the_mean_to_the_minimum(self):
        learner = on_one_row(
            target_pessimism=0.25, actor_pessimism=0.5, gamma=0.5, temperature=1e-9
        )
        for critics in (learner.critics, learner.target_critics):
            for critic, value in zip(critics, (1.0, 9.0), strict=True):
                critic.trainable_variables[-1].assign([value, value])
        row = learner.learn(1).history[-1]
        self.assertAlmostEqual(row["actor_loss"], -3.0, places=5)  # Halfway from 5 to 1.
        target = 2 + 0.5 * 4
        self.assertAlmostEqual(row["critic_loss"], np.var([1, 9]) + (5 - target) ** 2, places=4)

    def test_weights_decay_and_the_temperature_does_not(self):
        learner = on_one_row(weight_decay=0.5, temperature=0.1, learn_temperature=False)
        # The observation is 0, so no gradient reaches the kernels.
        kernels = [each.trainable_variables[0] for each in (learner.policy, *learner.critics)]
        before = [each.numpy() for each in kernels]
        learner.learn(3)
        np.testing.assert_allclose(kernels, np.multiply(before, 0.95**3), rtol=1e-5)
        self.assertAlmostEqual(learner.temperature, 0.1)

    def test_a_pool_s_own_rewards_set_the_scale(self):
        learner = on_one_row(normalize_rewards=True, gamma=0.0).learn(150)
        self.assertAlmostEqual(float(learner.critics[0]([0.0])[1]), 5, delta=0.05)

    @suite.long
    def test_all_together_resume_exactly_and_ignore_the_rewards_unit(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "checkpoint.zip")
        learner = on_pendulum(**EVERYTHING)
        first = [each.numpy() for each in learner.checkpoint_variables()["dynamics"]]
        learner.learn(7).save(path)
        learner.learn(1).learn(16)
        for old, new in zip(first, learner.checkpoint_variables()["dynamics"], strict=True):
            self.assertFalse(np.array_equal(old, new))

        other = on_pendulum(**EVERYTHING, unit=1024.0).learn(24)
        np.testing.assert_allclose(variables(other), variables(learner), atol=1e-4)

        resumed = on_pendulum(**EVERYTHING).restore(path).learn(1).learn(16)
        np.testing.assert_array_equal(variables(resumed), variables(learner))
        self.assertEqual(resumed.history[1]["entropy"], learner.history[1]["entropy"])

    def test_the_collector_always_acts_with_the_newest_weights(self):
        class Refreshing(learners.SAC):
            def collect(self, steps):
                self.collector.refresh()
                return super().collect(steps)

        def shake(learner, _):
            learner.policy.trainable_variables[-1].assign_add([1.0, 0.0])

        actions = []
        for kind in (learners.SAC, Refreshing):
            with mock.patch.object(converter, "convert", wraps=converter.convert) as convert:
                learner = on_pendulum(kind).learn(5, callbacks=[shake]).learn(3)
                shake(learner, {})
                actions.append(learner.learn(3).pool.last_n_batch(11)["action"])
            convert.assert_called_once()
        np.testing.assert_array_equal(*actions)

    def test_a_new_collector_does_not_get_the_old_one_s_weights(self):
        learner = on_pendulum().learn(4)
        other = learners.clone(learner.policy, reinitialize=True)
        other.trainable_variables[-1].assign([9.0, -9.0])
        learner.collector = learners.Collector(other, gymnasium.make("Pendulum-v1"), 0)
        np.testing.assert_allclose(learner.learn(4).pool.last_n_batch(4)["action"], 2, atol=1e-3)

    def test_a_subclass_of_the_pool_makes_each_batch_of_a_round(self):
        sizes = []

        class Counting(tfpolicies.ReplayPool):
            def random_n_step_batch(self, batch_size, n, gamma, seed, **options):
                sizes.append(batch_size)
                return super().random_n_step_batch(batch_size, n, gamma, seed, **options)

        learner = on_one_row(updates=3, xla=True)
        rows, learner.pool = learner.pool.last_n_batch(1), Counting(learner.pool.fields, 1)
        learner.pool.add_samples(rows)
        learner.learn(1)
        self.assertEqual(sizes, [2, 2, 2])

    @parameterized.parameters(
        ("dynamics_cost: it needs continuous", {"dynamics_cost": 1.0}),
        ("actor_delay: expected a positive", {"actor_delay": 0}),
        ("actor_pessimism: expected a number from 0 to 1", {"actor_pessimism": 2}),
    )
    def test_refusals(self, message, settings):
        with self.assertRaisesRegex(ValueError, message):
            on_one_row(**settings)

    def test_refuses_a_decay_beside_an_optimizer(self):
        parts = on_one_row()
        with self.assertRaisesRegex(ValueError, "weight_decay: the optimizer has its own"):
            learners.SAC(
                parts.policy, pool=parts.pool, critic=parts.critics[0], weight_decay=0.1,
                optimizer=keras.optimizers.SGD(),
            )  # fmt: skip


if __name__ == "__main__":
    absltest.main()
