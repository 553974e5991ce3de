"""The options with which our encoder gives the features of Stable-Baselines3's extractors."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np

from tfpolicies._core import choices, masks
from tfpolicies._core.layout import Layout
from tfpolicies._system import compat
from tfpolicies.interop.sb3 import observed
from tfpolicies.interop.sb3 import weights as torch_layers
from tfpolicies.interop.sb3.archive import Agent, Statistics, Unsupported
from tfpolicies.interop.sb3.observed import Observed
from tfpolicies.interop.sb3.weights import Weights
from tfpolicies.networks.encoder import Encoder
from tfpolicies.specs import Array, Nest, Path, Spec

_STANDARD = ("CombinedExtractor", "FlattenExtractor", "NatureCNN")
_EXTRACTORS = {f"stable_baselines3.common.torch_layers.{name}" for name in _STANDARD}
_LONE = "observation"  # The key of a lone array beside its mask, as in `ActionMaskWrapper`.
_NO_CLIP = 1e30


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
            raise Unsupported(
                f"its feature extractor is {kind}, whose code is not run. The ones that can be "
                f"imported are {', '.join(_STANDARD)}"
            )
        self._statistics = statistics
        self._leaves: dict[Path, _Leaf] = {}
        scales_images = agent.options.get("normalize_images", True)
        for key, array in observed.trace_back(
            agent.observation, statistics, channels_first
        ).items():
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
    shape = observed.channels_last(array.seen.shape)
    network, size = torch_layers.nature_cnn(weights, extractor, shape)
    return _Leaf(array, encoding, layers + network, size, is_turned=False)


def _scaling(array: Observed, scales_images: bool) -> tuple[str, list[keras.Layer]]:
    """A Box's encoding, and the layers that then bring it to the scale that the agent saw."""
    if not observed.is_image(array.seen):
        return "numbers" if array.moments else "raw", []
    factor = 1 / 255 if scales_images else 1.0
    if array.moments:
        return "numbers", [keras.layers.Rescaling(factor, dtype="float32")]
    # Read as an image, in [-1, 1], it also gets a ConvNet in a learner's critic.
    half = factor * 255 / 2
    return "image", [keras.layers.Rescaling(half, half, dtype="float32")]
