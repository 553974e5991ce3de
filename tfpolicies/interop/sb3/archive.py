"""Reads what `model.save` and `VecNormalize.save` wrote, as plain data."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import pathlib
import zipfile
from typing import Any, NamedTuple

import numpy as np

from tfpolicies._system import formats, pickles
from tfpolicies.interop.sb3 import torch_file
from tfpolicies.networks.normalizer import Moments
from tfpolicies.specs import Array, Spec

MAX_BYTES = 2**30
# Reading a pickle takes many times its size in memory. The ones that we need are a few kilobytes,
# or hold a few images.
_MAX_PICKLE_BYTES = 2**26

# The arrays of a Dict space in its own order, or a lone array under `None`.
SpecsByKey = dict[str | None, Spec]
RowsByKey = dict[str | None, Array]


class Agent(NamedTuple):
    """A model file.

    Attributes:
        policy_class: Its policy's class, as `module.name`.
        options: The `policy_kwargs`. A class among them is its `module.name`.
        observation: The space that the network sees, in which images have their channels first.
        action: The action space.
        weights: The policy's state dict.
        uses_sde: Whether it explored with gSDE.
        had_normalizer: Whether the file shows that it was trained under `VecNormalize`.
        original_shapes: Each array's shape before any `VecNormalize`, if the file shows it.
    """

    policy_class: str
    options: dict[str, Any]
    observation: SpecsByKey
    action: Spec
    weights: dict[str, Array]
    uses_sde: bool
    had_normalizer: bool
    original_shapes: dict[str | None, tuple[int, ...]]


class Statistics(NamedTuple):
    """A `VecNormalize`. `moments` has each normalised key, or `None` for a lone array."""

    moments: dict[str | None, Moments]
    clip: float
    epsilon: float


def read_agent(path: pathlib.Path) -> Agent:
    """The parts of a model file that acting needs."""
    with _reading(path, "a Stable-Baselines3 model"), zipfile.ZipFile(path) as archive:
        if "policy.pth" not in archive.namelist():
            raise ValueError(f"expected a policy.pth in it, got {archive.namelist()[:8]}")
        if any(archive.getinfo(name).file_size > MAX_BYTES for name in ("data", "policy.pth")):
            raise ValueError(f"it unpacks to over {MAX_BYTES:,} bytes")
        data = json.loads(torch_file.read_member(archive, "data"))
        options = dict(_entry(data, "policy_kwargs") or {})
        observation = _arrays(_entry(data, "observation_space"))
        original = _last_rows(data, "_last_original_obs", observation)
        weights = torch_file.read(torch_file.read_member(archive, "policy.pth"), MAX_BYTES)
        return Agent(
            _class_name(_entry(data, "policy_class")),
            {name: _option(value) for name, value in options.items()},
            observation,
            _spec(_entry(data, "action_space")),
            # `torch.compile` holds the policy, or any part of it, under this attribute.
            {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()},
            bool(data.get("use_sde") or options.get("use_sde")),
            _had_normalizer(data, observation, original),
            {key: rows.shape[1:] for key, rows in original.items()},
        )


def read_statistics(path: pathlib.Path) -> Statistics:
    """What a `VecNormalize` does to observations."""
    with _reading(path, "a saved VecNormalize"):
        with path.open("rb") as file:
            wrapper = _unpickle(file.read(_MAX_PICKLE_BYTES + 1))
        if not isinstance(wrapper, pickles.Inert) or not wrapper.name.endswith(".VecNormalize"):
            raise ValueError(f"it holds a {getattr(wrapper, 'name', type(wrapper).__name__)}")
        state = wrapper.state
        found = state["obs_rms"] if pickles.plain(state["norm_obs"]) else {}
        found = found if isinstance(found, dict) else {None: found}
        clip, epsilon = (float(pickles.plain(state[name])) for name in ("clip_obs", "epsilon"))
        if not (clip > 0 and 0 <= epsilon < np.inf):
            raise ValueError(f"its clip_obs is {clip} and its epsilon {epsilon}")
        return Statistics({key: _moments(each) for key, each in found.items()}, clip, epsilon)


def reason(error: Exception) -> str:
    """The end of a message about a file."""
    return f"it lacks {error}." if isinstance(error, KeyError) else f"{str(error).rstrip('.')}."


def _reading(path: pathlib.Path, expected: str) -> contextlib.AbstractContextManager[None]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file; expected {expected}.")
    return formats.reading(path, f"cannot be read as {expected}", reason)


def _unpickle(data: bytes) -> Any:
    if len(data) > _MAX_PICKLE_BYTES:
        raise ValueError(f"it holds a pickle of over {_MAX_PICKLE_BYTES:,} bytes")
    return pickles.load(io.BytesIO(data), objects=True)


def _entry(data: dict[str, Any], name: str) -> Any:
    """An attribute of the model. One that JSON could not hold is a pickle in base 64."""
    value = data[name]
    if isinstance(value, dict) and ":serialized:" in value:
        return _unpickle(base64.b64decode(value[":serialized:"]))
    return value


def _class_name(value: Any) -> str:
    if isinstance(value, type):
        return value.name  # type: ignore[attr-defined]
    # cloudpickle stores a script's own class or function whole, as a call to its helpers.
    while isinstance(value, pickles.Inert) and value.arguments:
        if value.name.endswith("_make_skeleton_class"):
            return str(value.arguments[1])
        value = value.arguments[0]
    return "a function"


def _option(value: Any) -> Any:
    value = pickles.plain(value)
    return _class_name(value) if isinstance(value, (type, pickles.Inert)) else value


def _last_rows(data: dict[str, Any], name: str, observation: SpecsByKey) -> RowsByKey:
    """An observation that the model kept, or nothing if it is unreadable: acting needs none."""
    try:
        kept = _entry(data, name)
        rows = {key: pickles.plain(kept if key is None else kept[key]) for key in observation}
    except pickles.MALFORMED:
        return {}
    return {key: each for key, each in rows.items() if isinstance(each, np.ndarray)}


def _had_normalizer(data: dict[str, Any], observation: SpecsByKey, original: RowsByKey) -> bool:
    """An on-policy agent keeps an original observation only under `VecNormalize`.

    An off-policy one always does. There it shows only if what the agent saw last has another dtype
    than the original, or has left the bounds that the original keeps.
    """
    if data.get("_last_original_obs") is None:
        return False
    if "buffer_size" not in data:
        return True
    seen = _last_rows(data, "_last_obs", observation)
    with contextlib.suppress(*pickles.MALFORMED):
        for key, spec in observation.items():
            before, after = original[key], seen[key]
            if before.dtype != after.dtype or spec.contains(before) > spec.contains(after):
                return True
    return False


def _moments(statistics: pickles.Inert) -> Moments:
    state = statistics.state
    mean, variance = (np.array(pickles.plain(state[name]), np.float64) for name in ("mean", "var"))
    count = float(pickles.plain(state["count"]))
    if not (np.isfinite(mean).all() and np.isfinite(variance).all() and 0 <= count < np.inf):
        raise ValueError("its statistics hold NaN or infinity")
    if mean.shape != variance.shape or (variance < 0).any():
        raise ValueError("its variance does not fit its mean")
    return Moments(count, mean, variance)


def _arrays(space: pickles.Inert) -> SpecsByKey:
    parts = space.state.get("spaces")
    if not isinstance(parts, dict):
        return {None: _spec(space)}
    return {key: _spec(part) for key, part in parts.items()}


def _spec(space: pickles.Inert) -> Spec:
    """From the attributes of a `gym` or Gymnasium space, which a subclass has too."""
    if not space.state.keys() & {"low", "n", "nvec"}:
        raise ValueError(f"its space {space.name} is no Box or discrete space")
    state = {name: pickles.plain(value) for name, value in space.state.items()}
    if "low" in state:
        return Spec(state["low"].shape, state["dtype"], state["low"], state["high"])
    if space.name.endswith("MultiBinary"):
        return Spec(tuple(np.atleast_1d(state["n"])), np.int8, kind="binary")
    if np.any(state.get("start", 0)):
        raise ValueError(
            "its discrete space does not start at 0, which Stable-Baselines3 takes no account of"
        )
    counts = np.asarray(state.get("nvec", state.get("n")))
    return Spec(counts.shape, state.get("dtype", np.int64), 0, counts - 1, "discrete")
