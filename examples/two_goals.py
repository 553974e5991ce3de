"""Trains a Gaussian and a flow policy on a task with two equally good actions, and plots both.

An episode is one throw at a board with two goals. Maximum-entropy training asks for a policy
proportional to `exp(reward / alpha)`, which has a mode on each goal. The flow can be that policy.
The Gaussian has one mode, so it must give up a goal.
"""

import pathlib
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from gymnasium import spaces
from matplotlib.figure import Figure

import tfpolicies
from tfpolicies import heads, networks

STEPS = flags.DEFINE_integer("steps", 1500, "Gradient steps for each policy.", lower_bound=1)
OUT = flags.DEFINE_string("out", "two_goals.png", "Where to write the picture.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights and the throws.")

GOALS = np.array([[-0.5, -0.3], [0.5, 0.3]], np.float32)
GOAL_WIDTH = 0.12
BATCH_SIZE = 256


def reward(actions: tf.Tensor) -> tf.Tensor:
    """Zero on a goal, and falling with the squared distance to the nearer one."""
    distances = tf.reduce_sum(tf.square(actions[:, None] - GOALS), axis=-1)
    return -tf.reduce_min(distances, axis=-1) / (2 * GOAL_WIDTH**2)


def observe(count: int) -> np.ndarray:
    """The board never changes, so every observation is the same."""
    return np.ones((count, 1), np.float32)


def train(head: heads.Head, steps: int, seed: int) -> tfpolicies.Policy:
    """Maximises `reward + alpha * entropy`, with gradients through the sampled actions."""
    keras.utils.set_random_seed(seed)
    policy = tfpolicies.ActorPolicy(
        spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (2,)), torso=networks.MLP((16,)), head=head
    )
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, steps))
    optimizer.build(policy.trainable_variables)

    @tf.function
    def update(alpha: tf.Tensor, step_seed: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            actions, log_probs = policy.actions_and_log_probs(observe(BATCH_SIZE), seed=step_seed)
            loss = tf.reduce_mean(log_probs - reward(actions) / alpha)
        optimizer.apply(tape.gradient(loss, policy.trainable_variables))

    for step in range(steps):
        # A high alpha at first keeps both goals in reach while the policy takes shape.
        alpha = 10.0 ** max(1 - 2 * step / steps, 0)
        update(tf.constant(alpha), tf.constant([seed, step]))
    return policy


def describe(policy: tfpolicies.Policy, seed: int) -> str:
    """How the throws divide between the goals, and the two parts of the objective."""
    actions, log_probs = policy.actions_and_log_probs(observe(10_000), seed=seed)
    distances = np.linalg.norm(np.asarray(actions)[:, None] - GOALS, axis=-1)
    left, right = np.mean(distances < 3 * GOAL_WIDTH, axis=0)
    return (
        f"left goal {left:.0%}, right goal {right:.0%}\n"
        f"reward {np.mean(reward(actions)):.2f}, entropy {-np.mean(log_probs):.2f}"
    )


def plot(policies: dict[str, tfpolicies.Policy], captions: dict[str, str]) -> Figure:
    """Each policy's density over the board."""
    axis = np.linspace(-0.995, 0.995, 200, dtype=np.float32)
    board = np.stack(np.meshgrid(axis, axis), axis=-1)
    densities = [each.distribution(observe(1)[0]).prob(board) for each in policies.values()]
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    panels = figure.subplots(1, len(policies), sharey=True)
    for panel, name, density in zip(panels, policies, densities, strict=True):
        image = panel.imshow(
            density, "Blues", origin="lower", extent=(-1, 1, -1, 1), vmin=0, vmax=np.max(densities)
        )
        panel.scatter(*GOALS.T, marker="x", color="tab:orange", label="goal")
        panel.set_title(f"{name}: {captions[name]}", fontsize=10)
        panel.set(xlabel="action[0]", xticks=(-1, 0, 1), yticks=(-1, 0, 1))
    panels[0].set_ylabel("action[1]")
    panels[0].legend(loc="upper left")
    figure.colorbar(image, ax=panels, label="density", shrink=0.75)
    return figure


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Expected only flags, got {argv[1:]}.")
    chosen = {"Gaussian": heads.Gaussian(), "Flow": heads.Flow(coupling="spline")}
    policies = {name: train(head, STEPS.value, SEED.value) for name, head in chosen.items()}
    captions = {name: describe(policy, SEED.value) for name, policy in policies.items()}
    for name, caption in captions.items():
        print(f"{name}: {', '.join(caption.splitlines())}")
    out = pathlib.Path(OUT.value)
    out.parent.mkdir(parents=True, exist_ok=True)
    plot(policies, captions).savefig(out, dpi=100)
    print(f"Wrote {out}")


if __name__ == "__main__":
    app.run(main)
