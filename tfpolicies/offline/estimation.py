"""Estimates a policy's return from the logs of another, or says why they cannot tell."""

from __future__ import annotations

import collections
import dataclasses
import statistics

import numpy as np

from tfpolicies._core.layout import Layout
from tfpolicies._system import checks, compat
from tfpolicies.offline import clipping, scoring
from tfpolicies.offline.importance import Estimator
from tfpolicies.policies.latent import LatentPolicy
from tfpolicies.policies.policy import Policy, require_policy
from tfpolicies.replay.logs import Block, Logs, Reader, Source
from tfpolicies.specs import Array, Spec
from tfpolicies.values.judging import Critic, require_critic

_RESAMPLES = 1000
_RESAMPLED_STEPS = 2**18  # So many steps of resamples are worked on at once.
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
    critic: Critic | None = None,
    self_normalized: bool = True,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """The return that a policy would get by sampling, by per-decision importance sampling.

    An unfinished episode counts for the steps that it has, and one that lacks its start is left
    out. A latent policy must sample its latents, on the same steps as the logs.

    Args:
        policy: Any policy with a density. To judge greedy choices, pass
            `ExploringPolicy(policy, temperature=0)`.
        logs: What `read_logs` takes or returns. Each row has its `observation`, `action` and
            `reward`, and the `log_prob` with which the action was drawn. With that step's `info`,
            saturated actions score exactly. If nothing marks episodes, each row is one.
        gamma: The discount.
        critic: A `values.DiscreteActionValues` or `ActionValue` for the policy's returns, fitted to
            other rows. The estimate is then doubly robust: the better the critic, the narrower
            the interval. SAC's critics fit poorly, since they include an entropy bonus.
        self_normalized: Whether to divide the weights by their mean. That keeps the estimate among
            the rewards seen and lowers its variance, for a bias that fades as the logs grow.
        confidence: That of the interval, from 1,000 bootstrap resamples of the episodes, or of
            4,096 random groups of them. It is widened where few episodes carry its variance.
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
        require_critic(critic, policy)
    random = np.random.default_rng(checks.integer(seed, "seed", least=0))
    reader = Reader(logs, policy.observation_spec)
    blocks, info = _read(policy, reader)
    estimator, census = Estimator(gamma, self_normalized, random, len(blocks)), _Census()
    actions, episodes = np.zeros((2, 3))
    for load in blocks:
        given = load()
        _require_log_probs(policy, info, given)
        census.add(given)
        if given.has_start.any():
            used = given if given.has_start.all() else given.only(given.has_start)
            log_ratios, errors, values = _score(policy, critic, used, random)
            actions += _moments(log_ratios)
            episodes += _moments(estimator.add(used, log_ratios, errors, values))

    census.require_ends(gamma)
    if policy.has_memory or gamma < 1:
        reader.require_episodes(estimator.longest, "gamma is below 1 or the policy has a memory")
    _require_overlap(actions, "actions")
    _require_enough(estimator, count := int(episodes[0]))
    _require_overlap(episodes, "episodes")
    value = float(estimator(np.ones(estimator.groups)))
    resampled = _resampled(estimator, random)
    low, high = _interval(value, resampled, confidence, estimator.degrees_of_freedom)
    unseen = value * estimator.unseen_share
    low, high = low + min(unseen, 0.0), high + max(unseen, 0.0)
    return Estimate(value, low, high, estimator.effective_size, count, census.notes())


def _score(
    policy: Policy, critic: Critic | None, logs: Logs, random: np.random.Generator
) -> tuple[Array, Array, Array]:
    """For each row: the log of the ratio, `reward - Q`, and `V`."""
    log_probs, q, v = scoring.score(policy, critic, logs, random)
    logs.require(log_probs < np.inf, "the policy's own log-prob is not a number")
    logs.require(np.isfinite(q + v), "the critic's values are not finite")
    is_clipped = clipping.clipped_rows(policy, logs)
    if "info" not in logs.rows:
        logs.require(
            ~is_clipped,
            "its action is on a bound, where only the step's info can tell a saturated action "
            "from a clipped one. Log the info",
        )
    log_ratios = np.where(is_clipped, -np.inf, log_probs - logs.rows["log_prob"])
    return log_ratios, logs.rows["reward"] - q, v


def _resampled(estimator: Estimator, random: np.random.Generator) -> Array:
    size = estimator.groups
    draws = (random.integers(size, size=size) for _ in range(_RESAMPLES))
    counts = np.array([np.bincount(each, minlength=size) for each in draws], float)
    parts = min(_RESAMPLES * estimator.longest // _RESAMPLED_STEPS + 1, _RESAMPLES)
    return np.concatenate([estimator(part) for part in np.array_split(counts, parts)])


def _interval(
    value: float, resampled: Array, confidence: float, degrees_of_freedom: float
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
    example = policy.traits().example
    for leaf in (example.posterior if "chunk" in policy.info_spec else example).leaves():
        if leaf.spec.size and leaf.spec.is_continuous and not leaf.noise_size:
            raise ValueError(
                "policy: no logged action is exactly that of a Deterministic head. Judge it with "
                "some noise, as ExploringPolicy(policy, noise_scale=0.1)."
            )


def _read(policy: Policy, reader: Reader) -> tuple[list[Block], set[str]]:
    """The blocks, and the keys of the logged info."""
    number = Spec((), np.float64)
    fields = {"observation": policy.observation_spec, "action": policy.action_spec}
    fields |= {"log_prob": number, "reward": number}
    # Another kind of head may have another kind of record, and then does without.
    if policy.info_spec and reader.holds("info", policy.info_spec):
        fields["info"] = policy.info_spec
    return reader.read(fields), reader.info_keys({*policy.info_spec, "chunk", "latent", _SMOOTHED})


def _require_log_probs(policy: Policy, logged: set[str], logs: Logs) -> None:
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
    actions, log_probs = Layout(policy.action_spec, "action").specs, logs.rows["log_prob"]
    if "latent" not in logged and not any(spec.is_continuous for spec in actions):
        problem = "expected the log_prob of a choice, at most 0"
        logs.require(log_probs <= _ROUNDING, problem, log_probs)


class _Census:
    """Counts the episodes that lack their start or their end."""

    def __init__(self) -> None:
        self._longest_whole = self._without_start = 0
        self._unfinished = collections.Counter[tuple[int, bool]]()  # By length and `has_start`.

    def add(self, logs: Logs) -> None:
        whole, is_open = logs.lengths[logs.has_start & logs.has_end], ~logs.has_end
        self._longest_whole = max(self._longest_whole, int(whole.max(initial=0)))
        self._without_start += int(np.sum(~logs.has_start))
        self._unfinished.update(
            zip(logs.lengths[is_open].tolist(), logs.has_start[is_open].tolist())
        )

    def require_ends(self, gamma: float) -> None:
        """Nothing says what comes after the longest finished episode, so little may lie beyond."""
        if not (longest := self._longest_whole):
            raise ValueError(
                "logs: no episode has both its start and its end, so none has a return."
            )
        beyond = [length for length, _ in self._unfinished.elements() if length >= longest]
        # One that is not much longer is within what the interval allows for.
        if sum(beyond) * gamma**longest >= 2 * longest:
            raise ValueError(
                f"logs: no finished episode has more than {longest:,} steps, and unfinished ones "
                f"got that far ({len(beyond):,}), so the logs cannot say what long episodes earn. "
                "Log until they end, or mark a time limit as `truncated`."
            )

    def notes(self) -> tuple[str, ...]:
        longest = max([self._longest_whole, *(length for length, _ in self._unfinished)])
        cut = sum(has_start and n < longest for n, has_start in self._unfinished.elements())
        notes = {
            "Episodes that lack their start were left out": self._without_start,
            "Unfinished episodes count for the steps that they have": cut,
        }
        return tuple(f"{note}: {count:,}." for note, count in notes.items() if count)


def _moments(log_ratios: Array) -> Array:
    """The ratios' number, their sum, and that of their squares."""
    ratios = np.exp(np.minimum(log_ratios, 100.0))
    return np.array([len(ratios), ratios.sum(), np.square(ratios).sum()])


def _require_overlap(moments: Array, what: str) -> None:
    """The ratios' mean is the chance that the policy does what the logging one could have."""
    _, mean, square = moments / moments[0]
    allowed = _SLACK + _STANDARD_ERRORS * np.sqrt(max(square - mean**2, 0.0) / moments[0])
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


def _require_enough(estimator: Estimator, episodes: int) -> None:
    size = min(estimator.effective_size, estimator.expected_size)
    if not estimator.effective_size:
        raise ValueError(f"logs: each episode has an action that the policy never takes. {_ADVICE}")
    if round(size) < _FEWEST_EFFECTIVE:
        raise ValueError(
            f"logs: their {episodes:,} episodes are worth {size:.1f} of the "
            f"policy's own, and an interval needs {_FEWEST_EFFECTIVE}. Log more episodes. {_ADVICE}"
        )
