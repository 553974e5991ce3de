"""Works out what the environment gives, from the space that an agent saw through its wrappers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfpolicies._system.notices import warn_once
from tfpolicies.interop.sb3.archive import Moments, Statistics, Unsupported
from tfpolicies.specs import Spec


class Observed(NamedTuple):
    """One array of the observation.

    Attributes:
        seen: Its spec in the agent's file.
        given: Its spec as the environment gives it.
        moments: Its statistics, in the shape that is given; `None` if it is not normalised.
        is_turned: Whether the agent saw it with its channels moved from the back to the front.
    """

    seen: Spec
    given: Spec
    moments: Moments | None
    is_turned: bool


def trace_back(
    spaces: dict[str | None, Spec], statistics: Statistics | None, channels_first: bool
) -> dict[str | None, Observed]:
    """Each array of `Agent.observation`, under the same key."""
    found = {key: _plain(spec, channels_first) for key, spec in spaces.items()}
    if statistics is None:
        return found
    for key, moments in statistics.moments.items():
        fitted = _normalized(spaces[key], moments, statistics.clip) if key in spaces else None
        if fitted is None:
            raise Unsupported(
                f"the normalizer does not fit it: that has statistics of shape {moments.mean.shape}"
                f"{'' if key is None else f' for {key!r}'}, and the agent observes "
                f"{spaces.get(None, spaces)}"
            )
        found[key] = fitted
    return found


def is_image(spec: Spec) -> bool:
    """As Stable-Baselines3 sees it."""
    return len(spec.shape) == 3 and spec == Spec(spec.shape, np.uint8)


def channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`(C, H, W)` as `(H, W, C)`."""
    return *shape[1:], shape[0]


def _plain(seen: Spec, channels_first: bool) -> Observed:
    # Stable-Baselines3 turns an image unless its first axis is already its shortest.
    if is_image(seen) and not channels_first and np.argmin(channels_last(seen.shape)) != 0:
        return Observed(seen, Spec(channels_last(seen.shape), np.uint8), None, True)
    return Observed(seen, seen, None, False)


def _normalized(seen: Spec, moments: Moments, clip: float) -> Observed | None:
    """The statistics have the shape that the environment gives. `None` if they cannot be its."""
    shape = moments.mean.shape
    if seen.kind != "box" or len(shape) != len(seen.shape):
        return None
    if shape == seen.shape:
        # `VecNormalize` puts floats within its clip in place of an image's space.
        was_image = len(shape) == 3 and seen == Spec(shape, np.float32, -clip, clip)
        return Observed(seen, Spec(shape, np.uint8) if was_image else seen, moments, False)
    if is_image(seen) and shape == channels_last(seen.shape):
        return Observed(seen, Spec(shape, np.uint8), moments, True)
    frames, rest = divmod(seen.shape[-1], max(shape[-1], 1))
    if rest or shape[:-1] != seen.shape[:-1]:
        return None
    warn_once(
        f"The normalizer is taken to be that of one frame in a stack of {frames}. VecFrameStack "
        "pads an episode's start after normalising, so pad it with the mean observation to match."
    )
    mean, variance = np.tile(moments.mean, frames), np.tile(moments.variance, frames)
    return Observed(seen, seen, Moments(moments.rows, mean, variance), False)
