"""Integrates each action leaf's density by importance sampling, with its own NumPy proposal."""

from __future__ import annotations

import math

import numpy as np

from tfpolicies import distributions
from tfpolicies._core import choices
from tfpolicies.distributions import Distribution
from tfpolicies.distributions.bounded import Bounded, Source
from tfpolicies.distributions.categorical import PlackettLuce
from tfpolicies.distributions.explored import Explored
from tfpolicies.distributions.wrappers import WithinBounds
from tfpolicies.specs import Spec
from tfpolicies.testing.contract.episode import Episode, expect
from tfpolicies.testing.contract.live import eagerly

_SAMPLES = 8192
# Student's t with these degrees of freedom has heavier tails than any head.
_FREEDOM = 5
_LOG_T_AT_ZERO = (
    math.lgamma((_FREEDOM + 1) / 2) - math.lgamma(_FREEDOM / 2) - math.log(_FREEDOM * math.pi) / 2
)
# Values `[_SAMPLES]` of one element, and their log-density under the proposal.
Proposal = tuple[np.ndarray, np.ndarray]


def check_density(episode: Episode) -> None:
    """The density integrates to 1, and samples and entropy agree with it."""
    with eagerly():
        distribution = episode.policy.distribution(episode.observations(()))
    for part, name in zip(distribution.leaves(), episode.interface.action.names, strict=True):
        while isinstance(part, distributions.Clamped):  # Its density is that of its proposal.
            part = part.base
        if part.noise_size:  # A point mass has no density.
            _check_leaf(part, name)


def _check_leaf(distribution: Distribution, name: str) -> None:
    spec = distribution.spec
    if isinstance(distribution, WithinBounds):
        low, high = (np.reshape(x, spec.shape) for x in (distribution.low, distribution.high))
        spec = Spec(spec.shape, spec.dtype, low, high)
    samples, drawn = map(np.asarray, distribution.sample_and_log_prob(_SAMPLES, seed=0))
    columns = samples.reshape(_SAMPLES, -1).T
    squashed = distribution.record_spec != () and not isinstance(
        distribution, distributions.ClippedNormal
    )
    on_bounds = ((samples == spec.low) | (samples == spec.high)) & (spec.low < spec.high)
    if squashed and on_bounds.mean(axis=0).max() > 1e-3:
        return  # The action's dtype cannot tell saturated points apart; only `info` can.
    random = np.random.default_rng(0)
    if spec.is_continuous:
        elements = zip(columns.astype(np.float64), spec.low.flat, spec.high.flat, strict=True)
        proposals = [_continuous(x, float(a), float(b), squashed, random) for x, a, b in elements]
    else:
        proposals = _discrete(columns, spec, random)
    values, log_q = (np.stack(each, axis=-1) for each in zip(*proposals, strict=True))
    log_p = np.asarray(distribution.log_prob(values.reshape(samples.shape)), np.float64)
    weights = np.exp(log_p - log_q.sum(axis=-1))
    _expect_mean(weights, 1.0, f"The integral of {name}'s density")

    # Centring on the samples' own mean takes most of the variance out of the comparison.
    centred = weights * np.where(weights > 0, log_p - drawn.mean(), 0.0)
    _expect_mean(
        drawn.mean() + centred + (drawn - drawn.mean()),
        float(drawn.mean()),
        f"Samples of {name} do not follow its density: the mean log_prob under the density",
    )
    slack = 0.1 * math.sqrt(spec.size) if _estimates_entropy(distribution) else 0.005
    entropy = float(distribution.entropy())
    _expect_mean(-drawn, entropy, f"The entropy of {name}, measured from samples,", slack)


def _estimates_entropy(distribution: Distribution) -> bool:
    """Whether it is a flow, a mixture or a ranking, whose entropy is itself an estimate."""
    if isinstance(distribution, WithinBounds):
        return _estimates_entropy(distribution.base)
    if isinstance(distribution, Bounded):
        return distribution.flow is not None or type(distribution.source).entropy is Source.entropy
    return isinstance(distribution, (Explored, PlackettLuce))


def _expect_mean(values: np.ndarray, wanted: float, subject: str, slack: float = 0.005) -> None:
    mean, error = values.mean(), values.std() / math.sqrt(len(values))
    expect(
        abs(mean - wanted) <= 4.5 * error + slack,
        f"{subject} is {mean:.4f} +- {error:.4f}, expected {wanted:.4f}.",
    )


def _discrete(columns: np.ndarray, spec: Spec, random: np.random.Generator) -> list[Proposal]:
    proposals = []
    for column, low, count in zip(columns, spec.low.flat, choices.counts(spec).flat, strict=True):
        seen = np.bincount(column.astype(np.int64) - int(low), minlength=count) / _SAMPLES
        shares = 0.9 * seen + 0.1 / count
        index = random.choice(count, _SAMPLES, p=shares)
        proposals.append((index + int(low), np.log(shares[index])))
    return proposals


def _continuous(
    column: np.ndarray, low: float, high: float, squashed: bool, random: np.random.Generator
) -> Proposal:
    """A fitted t distribution inside the bounds, and a point mass on each bound that has one."""
    if low == high:
        return column, np.zeros(_SAMPLES)
    low, high = (bound if abs(bound) < 1e38 else bound * math.inf for bound in (low, high))
    inside = column[(low < column) & (column < high)]
    points = _to_line(inside, low, high) if len(inside) > 10 else np.array([-1.0, 1.0])
    noise = random.standard_t(_FREEDOM, _SAMPLES)
    scale = max(points.std(), 1e-7)
    values, log_slope = _from_line(points.mean() + scale * noise, low, high)
    log_t = _LOG_T_AT_ZERO - (_FREEDOM + 1) / 2 * np.log1p(noise**2 / _FREEDOM)
    log_q = log_t - math.log(scale) - log_slope
    atoms = [] if squashed else [bound for bound in (low, high) if np.any(column == bound)]
    if not atoms:
        return values, log_q
    seen = np.array([*(np.mean(column == atom) for atom in atoms), len(inside) / _SAMPLES])
    shares = 0.9 * seen / seen.sum() + 0.1 / len(seen)
    kind = random.choice(len(shares), _SAMPLES, p=shares)
    values = np.choose(kind, [*atoms, values])
    return values, np.log(shares[kind]) + np.where(kind == len(atoms), log_q, 0.0)


def _to_line(values: np.ndarray, low: float, high: float) -> np.ndarray:
    if math.isinf(low) and math.isinf(high):
        return values
    above = np.log(values - low) if math.isfinite(low) else 0.0
    below = np.log(high - values) if math.isfinite(high) else 0.0
    return np.asarray(above - below)


def _from_line(points: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `_to_line`, and the log of its slope."""
    if math.isinf(low) and math.isinf(high):
        return points, np.zeros_like(points)
    points = np.clip(points, -60.0, 60.0)
    if math.isinf(high):
        return low + np.exp(points), points
    if math.isinf(low):
        return high - np.exp(-points), -points
    up, down = -np.logaddexp(0.0, -points), -np.logaddexp(0.0, points)
    return low + (high - low) * np.exp(up), math.log(high - low) + up + down
