"""Estimates a policy's return from the logs of another, or says why they cannot tell."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping

import numpy as np

from tfpolicies._core.layout import Layout
from tfpolicies._system import checks, compat
from tfpolicies.offline import clipping, scoring
from tfpolicies.offline.importance import Estimator
from tfpolicies.policies.latent import LatentPolicy
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.replay import logs as reading
from tfpolicies.replay.logs import Logs, Source
from tfpolicies.specs import Array, Nest, Spec

_RESAMPLES = 1000
_FEWEST_EFFECTIVE = 30
# The mean ratio may be this far from 1, and this many standard errors further.
_SLACK, _STANDARD_ERRORS = 0.01, 4
_RECORD, _SMOOTHED = "unsquashed", "smoothed_noise"
_ROUNDING = 1e-4
_ADVICE = "Explore more when logging, or judge a policy that is nearer to the logging one."


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What `estimate` returns.

    Attributes:
        value: The policy's estimated mean return.
        low: The lower end of its interval.
        high: The upper end.
        effective_size: How many of the policy's own episodes the logs are worth.
        episodes: How many the logs have.
        warnings: Notes on episodes that lack their start or their end. They cause no bias.
    """

    value: float
    low: float
    high: float
    effective_size: float
    episodes: int
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"{self.value:.4g} ({self.low:.4g} to {self.high:.4g}), from {self.episodes:,} "
            f"episodes that are worth {self.effective_size:,.0f}"
        )


def estimate(
    policy: Policy,
    logs: Source,
    gamma: float = 1.0,
    *,
    critic: scoring.Critic | None = None,
    self_normalized: bool = True,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """The return that a policy would get by sampling, by per-decision importance sampling.

    Args:
        policy: Any policy with a density. To judge greedy choices, pass
            `ExploringPolicy(policy, temperature=0)`.
        logs: As for `learners.Cloning`. Each row also has its `reward`, and the `log_prob` with
            which its action was drawn. With that step's `info`, saturated actions score exactly.
            If nothing marks episodes, each row is one.
        gamma: The discount.
        critic: A `values.DiscreteActionValues` or `ActionValue` for the policy's returns, fitted to
            other rows. The estimate is then doubly robust: the better the critic, the narrower
            the interval.
        self_normalized: Whether to divide the weights by their mean. That keeps the estimate among
            the rewards seen and lowers its variance, for a bias that fades as the logs grow.
        confidence: That of the interval, from a bootstrap over episodes.
        seed: Seeds the bootstrap, and the actions that an `ActionValue` is asked about.

    Raises:
        ValueError: A row's log-prob is missing, not finite or impossible; the error names it. Or
            the logs are not of the actions that the policy takes, or do not mark their episodes,
            or do not show how the long ones end, or are worth fewer than 30 episodes.
    """
    require_policy(policy, "policy")
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma: expected a number from 0 to 1, got {gamma}.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence: expected a number between 0 and 1, got {confidence}.")
    _require_propensities(policy)
    if critic is not None:
        scoring.require_critic(critic, policy)
    random = np.random.default_rng(checks.integer(seed, "seed", least=0))
    given = _read(policy, logs, expects_episodes=policy.has_memory or gamma < 1)
    _require_ends(given, gamma)
    used = given.only(given.has_start)

    log_probs, q, v = scoring.score(policy, critic, used, random)
    used.require(log_probs < np.inf, "the policy's own log-prob is not a number")
    used.require(np.isfinite(q + v), "the critic's values are not finite")
    is_clipped = clipping.clipped_rows(policy, used)
    if "info" not in used.rows:
        used.require(
            ~is_clipped,
            "its action is on a bound, where only the step's info can tell a saturated action "
            "from a clipped one. Log the info",
        )
    log_ratios = np.where(is_clipped, -np.inf, log_probs - used.rows["log_prob"])
    errors = used.rows["reward"] - q
    estimator = Estimator(used, log_ratios, errors, v, gamma, self_normalized, random)
    _require_overlap(log_ratios, "actions")
    _require_enough(estimator)
    _require_overlap(estimator.log_weights, "episodes")
    count = estimator.groups
    value = estimator(np.ones(count))
    resampled = [
        estimator(np.bincount(random.integers(count, size=count), minlength=count))
        for _ in range(_RESAMPLES)
    ]
    low, high = _interval(value, resampled, confidence, estimator.degrees_of_freedom)
    return Estimate(value, low, high, estimator.effective_size, len(used.lengths), _notes(given))


def _interval(
    value: float, resampled: list[float], confidence: float, degrees_of_freedom: float
) -> list[float]:
    """The resamples' percentiles, widened as Student's t is wider than a normal, to first order."""
    tail = (1 - confidence) / 2
    widening = 1 + (statistics.NormalDist().inv_cdf(tail) ** 2 + 1) / (4 * degrees_of_freedom)
    ends = np.quantile(resampled, [tail, 1 - tail], method="nearest")
    return [value + widening * (float(end) - value) for end in ends]


def _require_propensities(policy: Policy) -> None:
    if any(isinstance(x, LatentPolicy) and x.mode == "mean" for x in compat.all_layers(policy)):
        raise ValueError(
            "policy: no logged latent is exactly the mean. Judge it with mode='sample'."
        )
    for leaf in policy.traits().example.leaves():
        if leaf.spec.size and leaf.spec.is_continuous and not leaf.noise_size:
            raise ValueError(
                "policy: no logged action is exactly that of a Deterministic head. Judge it with "
                "some noise, as ExploringPolicy(policy, noise_scale=0.1)."
            )


def _read(policy: Policy, source: Source, expects_episodes: bool) -> Logs:
    source, number = reading.columns(source, policy.observation_spec), Spec((), np.float64)
    info = reading.field(source, "info")
    info = info if isinstance(info, Mapping) else {}
    fields = {"observation": policy.observation_spec, "action": policy.action_spec}
    fields |= {"log_prob": number, "reward": number}
    # Another kind of head may have another kind of record, and then does without.
    if policy.info_spec and _shapes_fit(policy.info_spec, info):
        fields["info"] = policy.info_spec
    reading.require_known_marks(source)
    logs = reading.read(source, fields)
    _require_same_draws(policy, set(info), logs)
    if expects_episodes and logs.lengths.max() == 1 and reading.field(source, "first") is None:
        raise ValueError(
            "logs: each row would be an episode, although gamma is below 1 or the policy has a "
            "memory. Log `first`, which is true for the first row of each episode."
        )
    actions = Layout(policy.action_spec, "action").specs
    if "latent" not in info and not any(spec.is_continuous for spec in actions):
        logged = logs.rows["log_prob"]
        logs.require(logged <= _ROUNDING, "expected the log_prob of a choice, at most 0", logged)
    return logs


def _shapes_fit(specs: Nest, logged: Nest) -> bool:
    """Whether a pool's specs, or a mapping's rows, hold these specs."""
    layout = Layout(specs, "info")
    try:
        leaves = layout.flatten(logged)
        shapes = [x.shape if isinstance(x, Spec) else np.shape(x)[1:] for x in leaves]
    except (TypeError, ValueError):
        return False
    return shapes == [spec.shape for spec in layout.specs]


def _require_same_draws(policy: Policy, logged: set[str], logs: Logs) -> None:
    """A log-prob that also counts a latent, or a proposal, can be set only against its like."""
    ours = set(policy.info_spec)
    if _SMOOTHED in ours | logged and logs.lengths.max() > 1:
        raise ValueError(
            "A SmoothedPolicy's noise carries over from step to step, so its log-probs do not "
            "multiply to an episode's. Neither the logs nor the policy can be smoothed."
        )
    ours, logged = ours - {_RECORD, _SMOOTHED}, logged - {_RECORD, _SMOOTHED}
    if ours != logged or (ours and "info" not in logs.rows):
        raise ValueError(
            f"logs: their info has {sorted(logged)} and the policy's has {sorted(ours)}, so the "
            "two log-probs may not be of the same draws. Log the steps' info and nothing else in "
            "it, and judge a policy of the same kind."
        )


def _require_ends(logs: Logs, gamma: float) -> None:
    """Nothing says what comes after the longest finished episode, so little may lie beyond it."""
    finished = logs.lengths[logs.has_start & logs.has_end]
    if not len(finished):
        raise ValueError("logs: no episode has both its start and its end, so none has a return.")
    longest = finished.max()
    beyond = logs.lengths[~logs.has_end & (logs.lengths >= longest)]
    # One that is not much longer is within what the interval allows for.
    if beyond.sum() * gamma**longest >= 2 * longest:
        raise ValueError(
            f"logs: no finished episode has more than {longest:,} steps, and unfinished ones got "
            f"that far ({len(beyond):,}), so the logs cannot say what long episodes earn. Log "
            "until they end, or mark a time limit as `truncated`."
        )


def _require_overlap(log_ratios: Array, what: str) -> None:
    """The ratios' mean is the chance that the policy does what the logging one could have."""
    ratios = np.exp(np.minimum(log_ratios, 100.0))
    mean, allowed = ratios.mean(), _SLACK + _STANDARD_ERRORS * ratios.std() / np.sqrt(len(ratios))
    if mean < 1 - allowed:
        raise ValueError(
            f"logs: about {1 - mean:.0%} of the policy's {what} are ones that the logging policy "
            f"never or hardly ever took, so the logs cannot say what it would earn. {_ADVICE}"
        )
    if mean > 1 + allowed:
        raise ValueError(
            f"logs: the ratios' mean is {mean:.3g}, and true propensities would give at most 1. So "
            "log_prob is not how the actions were drawn, as when greedy steps are mixed in."
        )


def _require_enough(estimator: Estimator) -> None:
    size = min(estimator.effective_size, estimator.expected_size)
    if not estimator.effective_size:
        raise ValueError(f"logs: each episode has an action that the policy never takes. {_ADVICE}")
    if round(size) < _FEWEST_EFFECTIVE:
        raise ValueError(
            f"logs: their {len(estimator.log_weights):,} episodes are worth {size:.1f} of the "
            f"policy's own, and an interval needs {_FEWEST_EFFECTIVE}. Log more episodes. {_ADVICE}"
        )


def _notes(logs: Logs) -> tuple[str, ...]:
    is_cut = logs.has_start & ~logs.has_end & (logs.lengths < logs.lengths.max())
    notes = {
        "Episodes that lack their start were left out": ~logs.has_start,
        "Unfinished episodes count for the steps that they have": is_cut,
    }
    return tuple(f"{note}: {which.sum():,}." for note, which in notes.items() if which.any())
