"""Decides how each Box of an observation is encoded, and refuses one that would be lost."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from tfpolicies._core import choices
from tfpolicies._core.layers import Layer, saved_arguments
from tfpolicies._core.layout import Layout, find_leaves
from tfpolicies._system import migrations
from tfpolicies.networks.normalizer import Moments, as_rows
from tfpolicies.specs import Array, Key, Spec

# A name for each key that has one, or one name for every Box.
Encodings: TypeAlias = "Mapping[Key, str] | str | None"

NAMES = ("image", "numbers", "raw", "auto", "dtype", "default")
# Beyond this, a network's outputs could overflow when they are squared.
LARGEST_FEATURE = 1e15
# Smaller grids are more often boards of codes than pictures.
_SMALLEST_PICTURE = 32
# A smaller deviation of a number that float32 cannot resolve is taken for noise.
_LEAST_SIGNAL = 1e-4
# Fewer rows may lie close together by chance.
_FEWEST_ROWS = 16
_BLURRED = (
    "its values are too close together, for their size, to differ in float32, to which "
    "observations are rounded before they are normalised. Subtract an offset in the environment, "
    "such as the starting time from a timestamp, or leave the leaf out with observation_keys."
)
_BEYOND_THE_LIMIT = (
    f"its bounds lie beyond the +-{LARGEST_FEATURE:g} to which features are limited, so all its "
    "values would look the same. Scale it in the environment, or pass normalize=True."
)


def record(model: Layer) -> None:
    """Makes a saved dict of encodings say that the leaves which it leaves out get the default."""
    saved = saved_arguments(model)
    if isinstance(saved.get("encodings"), Mapping):
        saved["encodings"] = {(): "default", **saved["encodings"]}


def read(
    layout: Layout, encodings: Encodings, preprocessed: Collection[int], torso_takes_pixels: bool
) -> dict[int, str]:
    """The name that the argument gives to each Box leaf, by its index. Later keys win.

    A user's layer may do its own scaling, so its leaves follow their dtype where it is left open.
    """
    encodings = "dtype" if encodings is None else encodings
    if not isinstance(encodings, (Mapping, str)):
        raise TypeError(f"encodings: expected one of {NAMES} or a dict of them, got {encodings!r}.")
    given, named = {}, dict[Key, str]({(): "default"})
    named.update(encodings if isinstance(encodings, Mapping) else {(): encodings})
    for key, name in named.items():
        if name not in NAMES:
            raise ValueError(f"encodings: expected one of {NAMES}, got {name!r}.")
        found = find_leaves(layout, key, None if key == () else "encodings")
        boxes = [index for index in found if layout.specs[index].kind == "box"]
        if not boxes and name in ("image", "numbers", "raw"):
            raise ValueError(f"encodings: expected a Box, got {[layout.names[i] for i in found]}.")
        for index in boxes:
            if name == "image":
                _require_image(layout.specs[index], layout.names[index])
            given[index] = name
    for index, name in given.items():
        if name == "auto" and index in preprocessed:
            given[index] = "dtype"
        elif name == "default" and are_pixels(layout.specs[index]):
            if torso_takes_pixels or index in preprocessed or migrations.keeps_pixels_flat():
                given[index] = "dtype"
    return given


def choose(spec: Spec, given: str | None, normalize: bool) -> str:
    """`"image"`, `"numbers"`, `"raw"`, `"discrete"`, or `"bytes"` for a scaled uint8 vector.

    Stored files depend on these rules, those of `"auto"` too: they decide the weights' shapes.
    """
    if spec.kind != "box":
        return "discrete" if spec.kind == "discrete" else "raw"
    if given in ("auto", "default") and are_pixels(spec):
        return "image"
    if given == "auto" and normalize and are_codes(spec):
        return "numbers"
    if given in ("image", "numbers", "raw"):
        return given
    if spec.dtype == np.uint8:
        return "image" if _is_grid(spec) else "bytes"
    return "numbers"


def are_pixels(spec: Spec) -> bool:
    """Whether a Box that is not uint8 has the shape and the bounds of an image."""
    if spec.dtype == np.uint8 or not _is_grid(spec) or not spec.size:
        return False
    side = min(image_size(spec))
    if np.all(spec.low == 0) and np.all(spec.high == 255):
        return side >= 8 or len(spec.shape) > 2
    is_unit = np.all(spec.high == 1) and (np.all(spec.low == 0) or np.all(spec.low == -1))
    return bool(is_unit) and side >= _SMALLEST_PICTURE


def are_codes(spec: Spec) -> bool:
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


def require_few_choices(spec: Spec, name: str) -> None:
    """Raises if a discrete leaf has too many values to be one-hot."""
    try:
        choices.counts(spec)
    except ValueError as error:
        raise ValueError(
            f"{name}: {error} Give it a preprocessor, such as keras.layers.Embedding."
        ) from None


def require_resolvable_bounds(spec: Spec, name: str, is_limited: bool) -> None:
    """Refuses a new network if the bounds alone show that different values would look the same."""
    low, high = spec.low.astype(np.float64), spec.high.astype(np.float64)
    varies = (low < high) & (np.abs(low) < 1e30) & (np.abs(high) < 1e30)
    low, high = low[varies], high[varies]
    if np.any(_is_blurred(Moments(np.inf, (low + high) / 2, ((high - low) / 4) ** 2))):
        migrations.refuse_if_new(ValueError(f"{name}: {_BLURRED}"))
    if is_limited and np.any((low >= LARGEST_FEATURE) | (high <= -LARGEST_FEATURE)):
        migrations.refuse_if_new(ValueError(f"{name}: {_BEYOND_THE_LIMIT}"))


def require_resolved(spec: Spec, name: str, values: Array, before: Moments, after: Moments) -> None:
    """Refuses values that rounding to float32 blurs, unless a stored run had them already.

    `before` and `after` are the leaf's statistics without and with them.
    """
    if spec.dtype == np.float32:
        if values.dtype == np.float32:
            return
        # The statistics saw them already rounded.
        after = Moments.empty(len(after.mean)).merged(as_rows(values, len(after.mean)))
    if np.any(_is_blurred(after) & ~_is_blurred(before)):
        raise ValueError(f"{name}: {_BLURRED}")


def _is_blurred(moments: Moments) -> Array:
    """For each column, whether it varies, but by no more than float32 rounds it."""
    varies = (moments.variance > _LEAST_SIGNAL**2) & (moments.count >= _FEWEST_ROWS)
    return varies & moments.is_constant


def _is_grid(spec: Spec) -> bool:
    return len(spec.shape) in (2, 3, 4)


def _require_image(spec: Spec, name: str) -> None:
    if not (_is_grid(spec) and np.isfinite(spec.low).all() and np.isfinite(spec.high).all()):
        raise ValueError(
            f"encodings: an image needs 2 to 4 axes and finite bounds, but {name} is {spec}."
        )
