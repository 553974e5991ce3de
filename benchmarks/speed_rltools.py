"""RLtools' SAC on Gymnasium's Pendulum, at its defaults and without its periodic evaluation."""

import os
from typing import Any

import gymnasium
import worker


def make_env() -> gymnasium.Env:
    env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1)
    env.reset(seed=0)
    return env


def small_sac() -> Any:
    os.environ["RL_TOOLS_FORCE_MKL"] = "1"  # Fail, rather than measure a slow build.
    import rltools

    # It stops training at its step limit, which is also the size of its pool.
    state = rltools.SAC(make_env, enable_evaluation=False, STEP_LIMIT=1_000_000).State(0)
    return worker.repeated(state.step, 1024)


worker.serve({"small sac": small_sac})
