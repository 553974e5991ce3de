"""What training chooses where a GPU is visible. The GPU is a mock, and the work runs on the CPU."""

from unittest import mock

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tfpolicies
from tfpolicies import learners, networks
from tfpolicies.learners import replicas
from tfpolicies.testing import CountingEnv


def filmed(env):
    space = gymnasium.spaces.Box(0, 255, (32, 32, 1), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, lambda _: space.low, space)


def gathers_bytes(function):
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return any(x.op == "GatherV2" and x.attr["Tparams"].type == tf.uint8 for x in nodes)


class GpuTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        self.visible = self.enter_context(
            mock.patch.object(tf.config, "get_visible_devices", return_value=[gpu])
        )

    def test_pictures_of_a_known_task_do_not_get_the_preset_of_its_numbers(self):
        sac = learners.for_env(filmed(gymnasium.make("Pendulum-v1")), capacity=8).settings
        self.assertEqual((sac.gamma, sac.decay_steps), (0.99, 100_000))
        self.assertTrue(sac.incremental_checkpoints)
        ppo = learners.for_env(filmed(gymnasium.make("CartPole-v1"))).settings
        self.assertEqual((ppo.gamma, ppo.epochs, ppo.learning_rate), (0.99, 3, 3e-4))

    @parameterized.parameters((learners.PPO, True), (learners.TRPO, True), (learners.PPO, False))
    def test_xla_gathers_every_minibatch_of_bytes_on_a_gpu_and_none_on_a_cpu(self, kind, has_gpu):
        if not has_gpu:
            self.visible.return_value = []
        trace, compiled = replicas.calls.trace, set()

        def spy(function, inputs, jit_compile=False):
            graph = trace(function, inputs)
            if gathers_bytes(graph):
                compiled.add(jit_compile)
            return graph

        env = filmed(CountingEnv())
        spaces = env.observation_space, env.action_space
        policy = tfpolicies.ActorPolicy(*spaces, networks.MLP(()), encodings="raw")
        with mock.patch.object(replicas.calls, "trace", spy):
            kind(policy, env, rollout_steps=8, batch_size=4, epochs=1).iterate()
        self.assertEqual(compiled, {has_gpu})

    def test_trpo_takes_its_second_derivatives_without_cudnn(self):
        env = gymnasium.make("CartPole-v1")
        torso = keras.Sequential([keras.layers.Reshape((2, 2)), keras.layers.LSTM(2)])
        policy = tfpolicies.ActorPolicy(env.observation_space, env.action_space, torso)
        learner = learners.TRPO(policy, env, rollout_steps=8, xla=False)
        batch, _ = learner._prepare(learner.collect(8), ())
        devices = tf.config.list_logical_devices
        with_gpu = lambda kind=None: ["a GPU"] if kind == "GPU" else devices(kind)
        with mock.patch.object(tf.config, "list_logical_devices", with_gpu):
            step = tf.function(lambda: learner._natural_step(batch), autograph=False)
            self.assertNotIn("Cudnn", str(step.get_concrete_function().graph.as_graph_def()))


if __name__ == "__main__":
    absltest.main()
