"""A run's options as `--set` and `run.json` give them, and how new ones replace old."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tfpolicies._system.notices import warn_once
from tfpolicies.cli import presets, spellings
from tfpolicies.cli.command import UserError
from tfpolicies.cli.presets import Preset


def _activation(value: object) -> str | None:
    import keras

    if spellings.is_none(value):
        return None
    # A registered one may come from the environment's module, which is imported later.
    if isinstance(value, str) and ">" in value:
        return value
    helpers = ("get", "serialize", "deserialize")
    own = (name for name in dir(keras.activations) if name[0] != "_" and name not in helpers)
    try:
        return spellings.choice(value, tuple(own))
    except ValueError:
        if isinstance(value, str) and value in keras.saving.get_custom_objects():
            return value
        raise


def _encodings(value: object) -> str | None:
    known = ("auto", "image", "numbers", "raw")
    return None if spellings.is_none(value) else spellings.choice(value, known)


def _hindsight(value: object) -> str:
    from tfpolicies.replay.hindsight import STRATEGIES

    return spellings.choice(value, STRATEGIES)


def _optional(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if spellings.is_none(value) else read(value)


# These are set by flags of their own.
FLAGS = ("steps", "num_envs", "processes", "memory", "eval_every")
# The learner checks the rest, which are its settings.
_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("steps", "num_envs"), functools.partial(spellings.whole, least=1)),
    **dict.fromkeys(("normalize", "magnify_sparse", "rms_norm"), spellings.truth),
    **dict.fromkeys(("decay", "processes"), spellings.truth),
    "hidden_sizes": spellings.sizes,
    "activation": _activation,
    "encodings": _encodings,
    "hindsight": _optional(_hindsight),
    "init_scale": spellings.number,
    "memory": _optional(functools.partial(spellings.choice, known=presets.CELLS)),
    "eval_every": _optional(lambda value: spellings.whole(value, least=0) or None),
    "eval_episodes": functools.partial(spellings.whole, least=1),
    "stop_at": _optional(spellings.number),
}


def read(name: str, value: object) -> tuple[str, Any]:
    """An option's name and value in their plain forms. A `ValueError` starts with the name."""
    name = name.strip().lower().replace("-", "_")
    try:
        return name, _READERS.get(name, spellings.scalar)(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}.") from None


def parse(assignments: Iterable[str]) -> Preset:
    """The options in the values of `--set`."""
    changes = {}
    for text in assignments:
        name, equals, value = text.partition("=")
        try:
            name, parsed = read(name, value.strip()) if equals else ("", None)
        except ValueError as error:
            is_known = name.strip().lower().replace("-", "_") in _READERS
            hint = "" if is_known else " Is it a setting? See `tfpolicies train --help`."
            raise UserError(f"--set {error}{hint}") from None
        if name in ("", *FLAGS):
            raise UserError(f"--set takes NAME=VALUE for a setting with no flag, got {text!r}.")
        changes[name] = parsed
    return changes


def apply(options: Preset, changes: Preset) -> Preset:
    """`options` after `changes`. `decay` and `decay_steps` set one thing: each ends the other."""
    merged = {**options, **changes}
    if changes.get("priority_exponent") and "recency" in options.keys() - changes.keys():
        merged["recency"] = 0.0  # Both choose the rows.
    if changes.get("decay_steps") is not None:
        if changes.get("decay"):
            warn_once("Both decay and decay_steps are set; decay_steps applies.")
        merged["decay"] = False
    elif "decay" in changes or "decay_steps" in changes:
        merged.update(decay=changes.get("decay", False), decay_steps=None)
    elif merged["decay"]:
        # Release 0.1 also stored the length of the run here.
        if (unused := merged.get("decay_steps")) not in (None, options["steps"]):
            warn_once(f"decay is true, so decay_steps {unused} is dropped. Set it with --set.")
        merged["decay_steps"] = None
    return merged
