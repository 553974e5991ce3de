"""Decides how each Box of an observation is encoded, and warns where that will lose it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from tfpolicies._core.layout import Layout, find_leaves, path_name
from tfpolicies._system import notices
from tfpolicies.specs import Array, Key, Spec

# A name for each key that has one, or one name for every Box.
Encodings: TypeAlias = "Mapping[Key, str] | str | None"

NAMES = ("image", "numbers", "raw", "auto")
# Beyond this, a network's outputs could overflow when the distribution squares them.
LARGEST_FEATURE = 1e6
# Smaller grids are more often boards of codes than pictures.
_SMALLEST_PICTURE = 32


def read(layout: Layout, encodings: Encodings) -> dict[int, str]:
    """The name that the argument gives to each Box leaf, by the leaf's index."""
    if encodings is None:
        return {}
    if not isinstance(encodings, (Mapping, str)):
        raise TypeError(f"encodings: expected one of {NAMES} or a dict of them, got {encodings!r}.")
    given = {}
    for key, name in encodings.items() if isinstance(encodings, Mapping) else [((), encodings)]:
        if name not in NAMES:
            raise ValueError(f"encodings: expected one of {NAMES}, got {name!r}.")
        found = find_leaves(layout, key, "encodings")
        boxes = [index for index in found if layout.specs[index].kind == "box"]
        if not boxes and name != "auto":
            raise ValueError(f"encodings: expected a Box, got {[layout.names[i] for i in found]}.")
        for index in boxes:
            if name == "image":
                _require_image(layout.specs[index], layout.names[index])
            given[index] = name
    return given


def choose(spec: Spec, given: str | None, normalize: bool) -> str:
    """`"image"`, `"numbers"`, `"raw"`, `"discrete"`, or `"bytes"` for a scaled uint8 vector.

    Stored files depend on these rules, those of `"auto"` too: they decide the weights' shapes.
    """
    if spec.kind != "box":
        return "discrete" if spec.kind == "discrete" else "raw"
    if given == "auto" and looks_like_pixels(spec):
        return "image"
    if given == "auto" and normalize and looks_like_codes(spec):
        return "numbers"
    if given not in (None, "auto"):
        return given
    if spec.dtype == np.uint8:
        return "image" if _is_grid(spec) else "bytes"
    return "numbers"


def looks_like_pixels(spec: Spec) -> bool:
    """Whether a Box that is not uint8 has the shape and the bounds of an image."""
    if spec.dtype == np.uint8 or not _is_grid(spec) or not spec.size:
        return False
    side = min(image_size(spec))
    if np.all(spec.low == 0) and np.all(spec.high == 255):
        return side >= 8 or len(spec.shape) > 2
    is_unit = np.all(spec.high == 1) and (np.all(spec.low == 0) or np.all(spec.low == -1))
    return bool(is_unit) and side >= _SMALLEST_PICTURE


def looks_like_codes(spec: Spec) -> bool:
    """Whether a Box is uint8, but too small for a picture."""
    is_picture = _is_grid(spec) and min(image_size(spec)) >= _SMALLEST_PICTURE
    return spec.dtype == np.uint8 and not is_picture


def height_axis(spec: Spec) -> int:
    """Axes before the height are stacked frames or channels; one after the width is colour."""
    if len(spec.shape) == 3:
        return int(spec.shape[0] < spec.shape[2] and spec.shape[1] > spec.shape[0])
    return 0 if len(spec.shape) == 2 else 1 + int(spec.shape[1] < min(spec.shape[2:]))


def image_size(spec: Spec) -> tuple[int, int]:
    """The height and the width."""
    axis = height_axis(spec)
    return spec.shape[axis], spec.shape[axis + 1]


def warn_flattened(layout: Layout, index: int) -> None:
    """Says that a leaf which looks like pixels is not treated so."""
    notices.warn_once(
        f"{layout.names[index]} looks like an image, but it is {layout.specs[index].dtype} and "
        f"not uint8, so it is flattened. Pass {_argument(layout, index, 'image')} to scale it "
        "and use a ConvNet, or 'numbers' to keep it so."
    )


def warn_not_normalized(layout: Layout, index: int) -> None:
    """Says that `normalize=True` passes a uint8 leaf by."""
    notices.warn_once(
        f"normalize=True does nothing to {layout.names[index]}: a uint8 Box is only scaled by its "
        f"bounds. Pass {_argument(layout, index, 'numbers')} to normalise it."
    )


def check_bounds(spec: Spec, name: str, is_limited: bool) -> None:
    """Warns if the bounds alone show that different values will look the same."""
    low, high = spec.low.astype(np.float64), spec.high.astype(np.float64)
    varies = (low < high) & (np.abs(low) < 1e30) & (np.abs(high) < 1e30)
    low, high = low[varies], high[varies]
    check_resolution(name, (low + high) / 2, (high - low) / 4)
    if is_limited and np.any((low >= LARGEST_FEATURE) | (high <= -LARGEST_FEATURE)):
        notices.warn_once(
            f"{name}: its bounds lie beyond the +-{LARGEST_FEATURE:g} to which features are "
            "limited, so all its values look the same. Subtract an offset in the environment, or "
            "pass normalize=True."
        )


def check_resolution(name: str, mean: Array, deviation: Array) -> None:
    """Warns if float32 has only ten or twenty values within a deviation of the mean."""
    # The normaliser does not magnify a deviation below 1e-4, so such a one is no signal.
    if np.any((deviation > 1e-4) & (deviation < 10 * np.finfo(np.float32).eps * np.abs(mean))):
        notices.warn_once(
            f"{name}: its values are too close together, for their size, to differ in float32, "
            "to which observations are rounded even before normalize=True applies. Subtract an "
            "offset in the environment, such as the starting time from a timestamp."
        )


def _is_grid(spec: Spec) -> bool:
    return len(spec.shape) in (2, 3, 4)


def _require_image(spec: Spec, name: str) -> None:
    if not (_is_grid(spec) and np.isfinite(spec.low).all() and np.isfinite(spec.high).all()):
        raise ValueError(
            f"encodings: an image needs 2 to 4 axes and finite bounds, but {name} is {spec}."
        )


def _argument(layout: Layout, index: int, encoding: str) -> str:
    key = path_name(layout.paths[index])
    return f"encodings={ ({key: encoding} if key else encoding)!r}"
