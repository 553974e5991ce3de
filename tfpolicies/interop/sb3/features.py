"""The observation that an agent's environment gives, and how our encoder makes its features."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np

from tfpolicies._core import choices
from tfpolicies._core.layout import Layout
from tfpolicies._core.legality import masks
from tfpolicies._system import compat
from tfpolicies._system.notices import warn_once
from tfpolicies.interop.sb3 import weights as torch_layers
from tfpolicies.interop.sb3.archive import Agent, Statistics
from tfpolicies.interop.sb3.weights import Weights
from tfpolicies.networks.encoder import Encoder
from tfpolicies.networks.normalizer import Moments
from tfpolicies.specs import Array, Nest, Path, Spec

_STANDARD = ("CombinedExtractor", "FlattenExtractor", "NatureCNN")
_EXTRACTORS = {f"stable_baselines3.common.torch_layers.{name}" for name in _STANDARD}
_LONE = "observation"  # The key of a lone array beside its mask, as in `ActionMaskWrapper`.
_NO_CLIP = 1e30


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


class _Leaf(NamedTuple):
    """How one array becomes `size` features. `is_turned` marks a flattened, turned image."""

    array: Observed
    encoding: str | None
    layers: list[keras.Layer]
    size: int
    is_turned: bool

    def order(self) -> Array:
        """Each of our features' place among the agent's."""
        if self.is_turned:
            return torch_layers.channels_last_order(self.array.given.shape)
        return np.arange(self.size)


class Features:
    """What stands between the observation and the first layer.

    Attributes:
        observation: The observation's specs, as the environment gives them.
        options: For `ActorPolicy` or a critic.
        size: How many features there are.
    """

    def __init__(
        self,
        agent: Agent,
        weights: Weights,
        extractor: str,
        statistics: Statistics | None,
        *,
        channels_first: bool,
        is_masked: bool,
    ) -> None:
        kind = agent.options.get("features_extractor_class")
        if kind is not None and kind not in _EXTRACTORS:
            raise ValueError(
                f"its feature extractor is {kind}, whose code is not run. The ones that can be "
                f"imported are {', '.join(_STANDARD)}"
            )
        self._statistics = statistics
        self._leaves: dict[Path, _Leaf] = {}
        scales_images = agent.options.get("normalize_images", True)
        for key, array in trace_back(agent, statistics, channels_first).items():
            if key is None:
                path: Path = (_LONE,) if is_masked else ()
                name = extractor
            else:
                path, name = (key,), f"{extractor}.extractors.{key}"
            self._leaves[path] = _leaf(array, weights, name, scales_images)

        leaves = self._leaves
        self.size = sum(leaf.size for leaf in leaves.values())
        specs = {path[0]: leaf.array.given for path, leaf in leaves.items() if path}
        if is_masked:  # One that the network sees too stays as it is.
            flags = Spec((int(choices.counts(agent.action).sum()),), np.int8, kind="binary")
            specs.setdefault(masks.DEFAULT_KEY, flags)
        self.observation: Nest = specs or leaves[()].array.given
        self.options: dict[str, Any] = {
            "normalize": False,  # Statistics that a learner began to keep would change its actions.
            "mask_key": masks.DEFAULT_KEY if is_masked else None,
            "observation_keys": list(leaves) if (masks.DEFAULT_KEY,) in leaves else None,
            "encodings": {path: leaf.encoding for path, leaf in leaves.items() if leaf.encoding},
            "preprocessors": {
                path: keras.Sequential(leaf.layers) for path, leaf in leaves.items() if leaf.layers
            },
        }
        if statistics is not None and statistics.moments:
            clip = min(statistics.clip, _NO_CLIP)
            self.options |= {"normalize": True, "magnify_sparse": True, "clip_normalized": clip}

    def reordered(self, kernel: Array) -> Array:
        """The first layer's kernel `[size, n]`, with its rows in the order of our features."""
        starts = np.cumsum([0, *(leaf.size for leaf in self._leaves.values())])
        places = {
            path: start + leaf.order()
            for (path, leaf), start in zip(self._leaves.items(), starts, strict=False)
        }
        paths = Layout(self.observation, "observation").paths
        return kernel[np.concatenate([places[path] for path in paths if path in places])]

    def copy_statistics(self, model: keras.Layer) -> None:
        """Gives the normalisers of a model with these options the moments of the file."""
        if self._statistics is None:
            return
        (encoder,) = (each for each in compat.all_layers(model) if isinstance(each, Encoder))
        for path, normalizer in encoder.normalizers().items():
            moments = self._leaves[path].array.moments
            assert moments is not None
            count, mean, variance = moments
            normalizer.adopt(count, mean.ravel(), variance.ravel(), self._statistics.epsilon)


def trace_back(
    agent: Agent, statistics: Statistics | None, channels_first: bool
) -> dict[str | None, Observed]:
    """What the environment gives, for each array that the agent saw through its wrappers."""
    spaces = agent.observation
    found = {key: _plain(spec, channels_first) for key, spec in spaces.items()}
    if statistics is None:
        return found
    for key, moments in statistics.moments.items():
        seen, original = spaces.get(key), agent.original_shapes.get(key)
        fitted = None if seen is None else _normalized(seen, original, moments, statistics.clip)
        if fitted is None:
            raise ValueError(
                f"the normalizer does not fit it: that has statistics of shape {moments.mean.shape}"
                f"{'' if key is None else f' for {key!r}'}, and the agent observes "
                f"{spaces.get(None, spaces)}"
            )
        found[key] = fitted
    return found


def _is_image(spec: Spec) -> bool:
    """As Stable-Baselines3 sees it."""
    return len(spec.shape) == 3 and spec == Spec(spec.shape, np.uint8)


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`(C, H, W)` as `(H, W, C)`."""
    return *shape[1:], shape[0]


def _plain(seen: Spec, channels_first: bool) -> Observed:
    # Stable-Baselines3 turns an image unless its first axis is already its shortest.
    if _is_image(seen) and not channels_first and np.argmin(_channels_last(seen.shape)) != 0:
        return Observed(seen, Spec(_channels_last(seen.shape), np.uint8), None, True)
    return Observed(seen, seen, None, False)


def _normalized(
    seen: Spec, original: tuple[int, ...] | None, moments: Moments, clip: float
) -> Observed | None:
    """The statistics have the shape that the environment gives. `None` if they cannot be its."""
    shape = moments.mean.shape
    if seen.kind != "box" or len(shape) != len(seen.shape):
        return None
    if shape == seen.shape:
        # `VecNormalize` puts floats within its clip in place of an image's space.
        was_image = len(shape) == 3 and seen == Spec(shape, np.float32, -clip, clip)
        return Observed(seen, Spec(shape, np.uint8) if was_image else seen, moments, False)
    if _is_image(seen) and shape == _channels_last(seen.shape):
        return Observed(seen, Spec(shape, np.uint8), moments, True)
    frames, rest = divmod(seen.shape[-1], max(shape[-1], 1))
    # Another task's statistics may divide the shape too, so the file must show a frame like these.
    if rest or shape[:-1] != seen.shape[:-1] or shape != original:
        return None
    warn_once(
        f"The normalizer is that of one frame in a stack of {frames}. VecFrameStack pads an "
        "episode's start after normalising, so pad it with the mean observation to match."
    )
    mean, variance = np.tile(moments.mean, frames), np.tile(moments.variance, frames)
    return Observed(seen, seen, Moments(moments.count, mean, variance), False)


def _leaf(array: Observed, weights: Weights, extractor: str, scales_images: bool) -> _Leaf:
    spec = array.given
    if spec.kind != "box":
        size = int(choices.counts(spec).sum()) if spec.kind == "discrete" else spec.size
        return _Leaf(array, None, [], size, is_turned=False)
    encoding, layers = _scaling(array, scales_images)
    if len(spec.shape) != 3 or f"{extractor}.cnn.0.weight" not in weights:
        return _Leaf(array, encoding, layers, spec.size, array.is_turned)
    if not array.is_turned:  # Our convolutions take the channels last.
        layers.append(keras.layers.Permute((2, 3, 1), dtype="float32"))
    shape = _channels_last(array.seen.shape)
    network, size = torch_layers.nature_cnn(weights, extractor, shape)
    return _Leaf(array, encoding, layers + network, size, is_turned=False)


def _scaling(array: Observed, scales_images: bool) -> tuple[str, list[keras.Layer]]:
    """A Box's encoding, and the layers that then bring it to the scale that the agent saw."""
    if not _is_image(array.seen):
        return "numbers" if array.moments else "raw", []
    factor = 1 / 255 if scales_images else 1.0
    if array.moments:
        return "numbers", [keras.layers.Rescaling(factor, dtype="float32")]
    # Read as an image, in [-1, 1], it also gets a ConvNet in a learner's critic.
    half = factor * 255 / 2
    return "image", [keras.layers.Rescaling(half, half, dtype="float32")]
