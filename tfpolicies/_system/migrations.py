"""The rules that exist only so that what earlier releases stored opens, and acts as it did."""

from __future__ import annotations

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import numpy.typing as npt

from tfpolicies._system.notices import warn_once

# The name of a normaliser that the same arguments did not make in 0.2.
AUTOMATIC_NORMALIZER = "automatic_normalizer"
# The networks in files of 0.1 and 0.2 limit their features to this, and clip unfed statistics.
EARLIER_LARGEST_FEATURE = 1e6
# In the config of a layer whose own constructor made a network for float pixels in 0.1 or 0.2.
FLAT_PIXELS = "flat_pixels"
_flat_pixels: contextvars.ContextVar[list[bool] | None]
_flat_pixels = contextvars.ContextVar(FLAT_PIXELS, default=None)
_is_rebuilding = contextvars.ContextVar("is_rebuilding", default=False)


@contextlib.contextmanager
def rebuilding() -> Iterator[None]:
    """The context in which a model is made again from its config: loaded, or cloned."""
    token = _is_rebuilding.set(True)
    try:
        yield
    finally:
        _is_rebuilding.reset(token)


def refuse_if_new(error: Exception) -> None:
    """Raises `error` for a new model. One that was stored before the check existed must open."""
    if not _is_rebuilding.get():
        raise error


def holds_module_weights(store: Mapping[str, Any]) -> bool:
    """Whether a policy file has values for a `tf.Module`'s variables. If not, this says so."""
    if not len(store.keys()):
        warn_once(
            "This file holds no values for the variables of a tf.Module or a Keras 2 layer, "
            "which release 0.1 did not save. They keep their initial values."
        )
    return bool(len(store.keys()))


def with_earlier_defaults(stored: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A network's stored arguments, with the values that 0.1 and 0.2 took for those left out.

    Args:
        stored: The arguments in its config.
        defaults: Its constructor's defaults today.
    """
    if not isinstance(default := defaults.get("encodings"), str) or default != "default":
        return stored
    stored = {"normalize": False, "encodings": None, **stored}
    if isinstance(stored["encodings"], Mapping):  # Later ones have an entry for the whole.
        stored["encodings"] = {(): "dtype", **stored["encodings"]}
    return stored


@contextlib.contextmanager
def flat_pixels(applies: bool) -> Iterator[None]:
    """A context in which the default encodings give float pixels no `ConvNet`."""
    token = _flat_pixels.set([] if applies else _flat_pixels.get())
    try:
        yield
    finally:
        _flat_pixels.reset(token)


def flat_pixels_note() -> list[bool]:
    """A list that is not empty once that context has mattered, and so must be saved."""
    note = _flat_pixels.get()
    return [] if note is None else note


def keeps_pixels_flat() -> bool:
    """Whether that context holds. Call it only where it would matter."""
    flat_pixels_note().append(True)
    return _flat_pixels.get() is not None


def is_automatic(weight: Any) -> bool:
    """Whether the weight is of a normaliser that the same arguments did not make in 0.2.

    Checkpoints and lists of weights go by position, so a model lists these last.
    """
    return AUTOMATIC_NORMALIZER in getattr(weight, "path", "")


def hold_automatic(model: Any) -> None:
    """Turns those normalisers off, for a model that gets weights which were trained without."""
    from tfpolicies._system import compat  # It imports TensorFlow, which reading a run need not.

    for layer in compat.all_layers(model):
        if layer.name == AUTOMATIC_NORMALIZER:
            layer.hold()


def earlier_gain(variance: npt.NDArray[Any]) -> npt.NDArray[np.float32]:
    """What 0.2's normalisers multiplied by. A column that has this gain goes on with it."""
    return ((variance + 1e-8) ** -0.5).astype(np.float32)


# The learners' defaults in 0.1 and 0.2, which their checkpoints and run.json do not record.
_ON_POLICY_DEFAULTS = {
    "gamma": 0.99,
    "rollout_steps": 2048,
    "epochs": 10,
    "normalize_rewards": False,
}
_EARLIER_SETTINGS: dict[str, dict[str, Any]] = {
    "ppo": {
        **_ON_POLICY_DEFAULTS,
        "learning_rate": 3e-4,
        "batch_size": 64,
        "entropy_cost": 0.0,
        "value_cost": 0.5,
        "target_kl": None,
    },
    "trpo": {**_ON_POLICY_DEFAULTS, "learning_rate": 1e-3, "batch_size": 128},
    "sac": {
        **dict.fromkeys(("rollout_steps", "updates", "n_step", "actor_delay"), 1),
        **dict.fromkeys(("temperature", "target_pessimism", "actor_pessimism"), 1.0),
        **dict.fromkeys(("weight_decay", "recency", "dynamics_cost", "log_barrier"), 0.0),
        **dict.fromkeys(("target_entropy", "hindsight"), None),
        "gamma": 0.99,
        "learning_rate": 3e-4,
        "batch_size": 256,
        "learning_starts": 100,
        "tau": 0.005,
        "critic_warmup": 0,
        "embedding_width": 0,
        "huber_threshold": 0.0,
        "priority_exponent": 0.0,
        "importance_exponent": 0.4,
        "normalize_rewards": False,
    },
}
_EARLIER_CRITICS = {
    "critic_torso": {"hidden_sizes": [256, 256], "rms_norm": False},
    "shares_torso": False,
}
# What a run.json of 0.1 means by leaving these out.
_EARLIER_OPTIONS = {
    **dict.fromkeys(("encodings", "memory", "eval_every", "stop_at"), None),
    "rms_norm": False,
    "magnify_sparse": True,
    "processes": False,
    "shares_torso": False,
    "eval_episodes": 20,
}
_EARLIER_SAC_OPTIONS = {"sequence_length": 16, "burn_in": 8}
_FIRST_CHECKPOINT_WITH_RECORD = 3


def run_options(algo: str, options: dict[str, Any], version: int) -> dict[str, Any]:
    """The options of a run.json, with the values that its version took for those left out."""
    if version == 1:
        earlier = _EARLIER_OPTIONS | _EARLIER_SETTINGS[algo]
        options = earlier | (_EARLIER_SAC_OPTIONS if algo == "sac" else {}) | options
        if options.get("decay"):  # 0.1 also stored the length of the run here.
            options["decay_steps"] = None
    return options


def checkpoint_record(algo: str, policy: Mapping[str, str]) -> dict[str, Any]:
    """What a checkpoint of version 1 or 2 would record today, given its policy's configs."""
    defaults = _EARLIER_SETTINGS.get(algo, {}) | _EARLIER_CRITICS
    # The same lines give these arguments other values today.
    configs = {k: v for k, v in policy.items() if not re.search("/(normalize|encodings)(/|$)", k)}
    return {"defaults": defaults, "makeup": configs, "callbacks": {}}


def stored_variables(
    groups: Mapping[str, list[Any]],
    stored: Mapping[str, Sized],
    version: int,
    is_module_weight: Callable[[Any], bool],
) -> dict[str, list[Any]]:
    """Those of a learner's variables for which a checkpoint of this version has values."""
    kept = dict(groups)
    if version < _FIRST_CHECKPOINT_WITH_RECORD:
        kept = {name: [x for x in group if not is_automatic(x)] for name, group in kept.items()}
    if version == 1:  # It held neither a tf.Module's variables, nor seeds, nor a subclass's own.
        for name, group in list(kept.items()):
            if len(group) != len(stored.get(name, ())):
                kept[name] = [
                    each for each in group if name in stored and not is_module_weight(each)
                ]
                if not name.endswith(" seeds") and len(kept[name]) == len(stored.get(name, ())):
                    warn_once(
                        f"Release 0.1 did not save all of the {name}. The rest keep their values."
                    )
    return {name: group for name, group in kept.items() if group}


def misfit_advice(version: int) -> str:
    """For the error about a checkpoint whose weights have other shapes."""
    advice = " If its policy observes float pixels, build that with encodings=None, as 0.2 did."
    return advice if version < _FIRST_CHECKPOINT_WITH_RECORD else ""


def after_checkpoint(model: Any, version: int) -> None:
    """Call this for each model that has been given a checkpoint's weights."""
    if version < _FIRST_CHECKPOINT_WITH_RECORD:
        hold_automatic(model)


def cloning_state(state: Mapping[str, Any], factors: Sequence[Any]) -> Mapping[str, Any]:
    """0.2 stored none: it weighed all rows alike, and took the same steps for all outputs."""
    return state.get("cloning", {"balances": False, "factors": list(map(np.ones_like, factors))})


def reward_scale(stored: Sequence[Any]) -> list[Any]:
    """0.1 stored only the moments and the running returns, and 0.2 also the largest return."""
    return [*stored, *[None, None, 0.0, np.zeros(0)][len(stored) :]]
