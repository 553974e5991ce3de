"""What `for_env` changes for a few well-known tasks, on which it was tuned.

`rollout_steps` is the whole rollout here, which the environments share. `steps` is how long the
command trains unless it is told.
"""

from typing import Any

STEPS = 100_000

# fmt: off
_TASKS: dict[tuple[str, str], dict[str, Any]] = {
    ("sac", "Pendulum"): dict(
        steps=10_000, hidden_sizes=[64, 64], learning_rate=3e-3, tau=0.03, temperature=0.05,
        learning_starts=300, gamma=0.98, n_step=1, recency=0.0, dynamics_cost=0.0,
        embedding_width=0,
    ),
    ("sac", "CartPole"): dict(
        steps=50_000, hidden_sizes=[64, 64], learning_rate=2e-3, n_step=10, tau=0.02,
    ),
    ("ppo", "CartPole"): dict(rollout_steps=1024, gamma=0.995, entropy_cost=0.0),
    ("ppo", "Acrobot"): dict(
        steps=500_000, rollout_steps=4096, batch_size=64, epochs=4, gamma=0.99, gae_lambda=0.94,
        entropy_cost=0.0,
    ),
    ("ppo", "Pendulum"): dict(
        steps=200_000, batch_size=128, gamma=0.95, gae_lambda=0.9, entropy_cost=0.02,
        activation="relu", init_scale=1.0,
    ),
    ("ppo", "Taxi"): dict(
        steps=500_000, gamma=0.95, gae_lambda=0.8, learning_rate=2e-3, entropy_cost=0.03,
    ),
    ("ppo", "HalfCheetah"): dict(
        steps=1_000_000, gamma=0.98, gae_lambda=0.92, learning_rate=3e-4, hidden_sizes=[128, 128],
        activation="relu", init_scale=0.4,
    ),
    ("trpo", "CartPole"): dict(
        rollout_steps=1024, batch_size=512, epochs=20, gamma=0.995, max_kl=0.005, damping=1e-3,
    ),
    ("trpo", "Pendulum"): dict(
        steps=200_000, gamma=0.95, gae_lambda=0.9, epochs=15, batch_size=128, activation="relu",
        init_scale=1.0,
    ),
}
# fmt: on


def find(algo: str, env_id: str) -> dict[str, Any]:
    """The preset for an id such as `CartPole-v1`, whatever its version. It may be empty."""
    return dict(_TASKS.get((algo, env_id.rpartition("-v")[0] or env_id), {}))
