"""SAC's hyperparameters."""

from __future__ import annotations

import dataclasses

from tfpolicies.learners.settings import Count, Fraction, Positive, Settings, Steps, Weight
from tfpolicies.replay.hindsight import STRATEGIES, Hindsight


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACSettings(Settings):
    """Adds to `Settings`. Several defaults follow from the task, as the manual's table shows.

    Attributes:
        capacity: The replay pool's rows. Default: a million, or as many as fit in 8 GiB.
        batch_size: The steps in a batch, on each worker; with memory, in whole sequences.
        learning_starts: The steps taken before the first update.
        rollout_steps: The steps of each environment between rounds of updates. Default: their
            share of 32, or 1 if `updates` is given.
        updates: The updates in a round. Under XLA they run as one loop, so long rounds are faster.
            Default: one for each step.
        n_step: How many rewards a target sums before it bootstraps. With `None`, half the action's
            dimensions, from 3 to 8, while episodes have terminated at least once in 500 steps, and
            else 1: a sum carries the news of a fall back sooner, but counts the cost of exploring.
        tau: How far the target critics move towards the critics in each update.
        temperature: The entropy's weight at the start.
        learn_temperature: Whether that weight is tuned to meet `target_entropy`.
        target_entropy: Default: minus half the number of continuous dimensions, for actions
            rescaled to [-1, 1], and minus all of more than six; or half the largest entropy of a
            discrete action. For actions of both kinds, it is the continuous leaves' target.
        discrete_target_entropy: For actions of both kinds, the discrete leaves' target, which has
            a temperature of its own. Default: half their largest entropy.
        log_barrier: The actor also maximises the mean log-prob of the legal discrete actions, with
            this weight times the temperature. Without it, an action whose chance has sunk to
            nearly 0 gets no gradient, however good the critics find it.
        critic_warmup: For a policy that is already good, which fresh critics would ruin. For
            these first steps only the critics learn, with a `tau` of at least 0.1; the policy,
            its statistics and the temperature hold still. Then the actor also pays for its KL
            to that policy, with the fading weight `mean |Q| * (critic_warmup / steps)**2 / 2`.
            A learned temperature does not sink below a tenth of that weight.
        target_pessimism: How the critics' targets combine the two values: from 0, their
            mean, to 1, the smaller. With `None`, 1 while episodes terminate that often, else 0.8.
        actor_pessimism: The same for the value that the actor maximises. With `None`, 1 while
            episodes terminate that often, and else 0.
        actor_delay: The actor and the temperature learn in one of this many updates.
        weight_decay: Each update also multiplies the networks' weights by
            `1 - learning rate * weight_decay`, as in AdamW.
        recency: Rows are replayed with a density that rises as this power of their position,
            from 0 at the oldest to 1 at the newest. 0 is uniform.
        normalize_rewards: Whether to divide rewards by the discounted return's deviation, or by a
            fifth of the largest return if that is more. Values and the temperature are then in
            that unit, and the pool's rewards not.
        embedding_width: The width of the embeddings that the critics read, and of their layers.
            A network learns them by predicting the embedding `n_step` steps later. 0 for plain
            critics. Default: 128, for continuous actions without pictures, memory or goals.
        huber_threshold: Beyond this error the critics' loss grows linearly, and below it all rows
            have the same priority. 0 for the squared error.
        dynamics_cost: The weight of a second loss, for plain critics of continuous actions: each
            also predicts how the observation's floats change, in units of their usual change.
            Pictures and features that are often constant are left out.
            It suits values of about 1, as `normalize_rewards` gives. The critics then learn
            through `values_and_embeddings`.
        sequence_length: For a policy or a critic with memory, how far gradients flow back.
        burn_in: How many steps before each sequence only warm up that memory.
        hindsight: `"future"` or `"final"`, to replay most steps with a goal that their episode
            reached, as judged by the environment's `compute_reward`; or a `tfpolicies.Hindsight`.
        priority_exponent: Rows are replayed in proportion to this power of the critics' last error
            on them. 0 is uniform, and 0.6 is usual.
        importance_exponent: How far the critics' loss makes up for those priorities: from 0, not
            at all, to 1, wholly.
    """

    learning_rate: Positive = 1e-3
    capacity: Count | None = None
    batch_size: Count = 128
    learning_starts: Steps = 500
    rollout_steps: Count = 32
    updates: Count = 32
    n_step: Count | None = 3
    tau: Fraction = 0.01
    temperature: Positive = 0.01
    learn_temperature: bool = True
    target_entropy: float | None = None
    critic_warmup: Steps = 0
    target_pessimism: Fraction | None = 1.0
    actor_pessimism: Fraction | None = 1.0
    actor_delay: Count = 2
    weight_decay: Weight = 0.01
    recency: Weight = 1.0
    normalize_rewards: bool = True
    dynamics_cost: Weight = 0.1
    discrete_target_entropy: float | None = None
    log_barrier: Weight = 0.0
    sequence_length: Count = 16
    burn_in: Steps = 8
    hindsight: str | Hindsight | None = None
    priority_exponent: Fraction = 0.0
    importance_exponent: Fraction = 0.4
    embedding_width: Steps = 0
    huber_threshold: Weight = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.hindsight, Hindsight) or self.hindsight in (None, *STRATEGIES)):
            raise ValueError(
                f"hindsight: expected one of {STRATEGIES}, a tfpolicies.Hindsight or none, got "
                f"{self.hindsight!r}."
            )
