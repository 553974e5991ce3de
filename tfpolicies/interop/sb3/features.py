"""The options with which our encoder gives the features of Stable-Baselines3's extractors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from tfpolicies._core import choices, masks
from tfpolicies._core.layout import Layout
from tfpolicies._system import compat
from tfpolicies.interop.sb3 import weights as torch_layers
from tfpolicies.interop.sb3.archive import Agent, Moments, Statistics, Unsupported
from tfpolicies.interop.sb3.weights import Weights
from tfpolicies.networks.encoder import Encoder
from tfpolicies.specs import Array, Nest, Path, Spec

_STANDARD = ("CombinedExtractor", "FlattenExtractor", "NatureCNN")
_EXTRACTORS = {f"stable_baselines3.common.torch_layers.{name}" for name in _STANDARD}
_LONE = "observation"  # The key of a lone array beside its mask, as in `ActionMaskWrapper`.
_NO_CLIP = 1e30


class _Leaf(NamedTuple):
    """How one array is read. `order()` has each of our features' place among the original's."""

    spec: Spec
    encoding: str | None
    layers: list[keras.Layer]
    size: int
    order: Callable[[], Array]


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
        spaces, is_dict = agent.observation, None not in agent.observation
        self._statistics, moments = statistics, statistics.moments if statistics else {}
        _require_fit(moments, spaces)
        self._leaves: dict[Path, _Leaf] = {}
        self._moments: dict[Path, Moments] = {}
        scales_images = agent.options.get("normalize_images", True)
        for key, spec in spaces.items():
            path = (key,) if is_dict else (_LONE,) if is_masked else ()
            name = f"{extractor}.extractors.{key}" if is_dict else extractor
            own = moments.get(key)
            self._leaves[path] = _leaf(spec, weights, name, own, channels_first, scales_images)
            if own is not None:
                self._moments[path] = own

        leaves = self._leaves
        self.size = sum(leaf.size for leaf in leaves.values())
        specs = {path[0]: leaf.spec for path, leaf in leaves.items() if path}
        if is_masked:  # One that the network sees too stays as it is.
            flags = Spec((int(choices.counts(agent.action).sum()),), np.int8, kind="binary")
            specs.setdefault(masks.DEFAULT_KEY, flags)
        self.observation: Nest = specs or leaves[()].spec
        self.options: dict[str, Any] = {
            "mask_key": masks.DEFAULT_KEY if is_masked else None,
            "observation_keys": list(leaves) if (masks.DEFAULT_KEY,) in leaves else None,
            "encodings": {path: leaf.encoding for path, leaf in leaves.items() if leaf.encoding},
            "preprocessors": {
                path: keras.Sequential(leaf.layers) for path, leaf in leaves.items() if leaf.layers
            },
        }
        if statistics is not None and moments:
            self.options |= {"normalize": True, "clip_normalized": min(statistics.clip, _NO_CLIP)}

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
            count, mean, variance = self._moments[path]
            normalizer.adopt(count, mean.ravel(), variance.ravel(), self._statistics.epsilon)


def _require_fit(moments: dict[str | None, Moments], spaces: dict[Any, Spec]) -> None:
    for key, each in moments.items():
        spec, found = spaces.get(key), each.mean.shape
        shapes = () if spec is None or spec.kind != "box" else (spec.shape, _turned(spec.shape))
        if found not in shapes:
            observed = spaces[None] if None in spaces else spaces
            raise Unsupported(
                f"the normalizer is another agent's: it has statistics of shape {found}"
                f"{'' if key is None else f' for {key!r}'}, and this one observes {observed}"
            )


def _leaf(
    spec: Spec,
    weights: Weights,
    extractor: str,
    moments: Moments | None,
    channels_first: bool,
    scales_images: bool,
) -> _Leaf:
    if spec.kind != "box":
        size = int(choices.counts(spec).sum()) if spec.kind == "discrete" else spec.size
        return _Leaf(spec, None, [], size, lambda: np.arange(size))
    is_image = len(spec.shape) == 3 and spec == Spec(spec.shape, np.uint8)
    # Stable-Baselines3 moves an image's channels to the front, after any `VecNormalize`.
    was_turned = moments.mean.shape != spec.shape if moments else is_image and not channels_first
    given = Spec(_turned(spec.shape), spec.dtype, 0, 255) if was_turned else spec
    encoding, layers = "numbers" if moments else "raw", []
    if is_image:
        top = 1 / 255 if scales_images else 1.0
        if moments:
            layers.append(keras.layers.Rescaling(top, dtype="float32"))
        else:  # Read as an image, in [-1, 1], it also gets a ConvNet in a learner's critic.
            encoding, half = "image", top * 255 / 2
            layers.append(keras.layers.Rescaling(half, half, dtype="float32"))
    if len(spec.shape) == 3 and f"{extractor}.cnn.0.weight" in weights:
        layers += [] if was_turned else [keras.layers.Permute((2, 3, 1), dtype="float32")]
        network, size = torch_layers.nature_cnn(weights, extractor, _turned(spec.shape))
        return _Leaf(given, encoding, layers + network, size, lambda: np.arange(size))
    if was_turned:
        order = lambda: torch_layers.channels_last_order(given.shape)
        return _Leaf(given, encoding, layers, spec.size, order)
    return _Leaf(given, encoding, layers, spec.size, lambda: np.arange(spec.size))


def _turned(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An image's shape with its channels moved from the front to the back."""
    return (*shape[1:], shape[0]) if len(shape) == 3 else shape
