"""A run's options, as flags, `--set` and `run.json` give them. People edit that file by hand."""

from __future__ import annotations

import contextlib
import functools
import json
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator

from tfpolicies._system import files, formats, migrations
from tfpolicies._system.validation import validate
from tfpolicies.cli import command, literals
from tfpolicies.cli.command import UserError
from tfpolicies.cli.task import Task
from tfpolicies.runs.directory import CONFIG

FORMAT_VERSION = 2
_LARGEST_SEED = 2**32 - 1
_ALGORITHMS = ("sac", "ppo", "trpo")
HEADS = ("gaussian", "beta", "flow", "spline", "categorical", "bernoulli")
_CELLS = ("gru", "lstm")
# The options that have flags of their own, in place of `--set`.
FLAGS = ("steps", "num_envs", "processes", "memory", "eval_every")
# Those that the library is not told.
_THE_COMMAND_S = ("num_envs", "processes", "eval_every", "eval_episodes", "stop_at")
# Keras's names that people spell in several ways. Any other is passed on as it is.
_ACTIVATIONS = tuple(
    "celu elu gelu hard_sigmoid hard_silu hard_swish hard_tanh leaky_relu linear mish relu relu6 "
    "selu sigmoid silu softplus softsign swish tanh".split()
)


def _optional(read: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if literals.is_none(value) else read(value))


def _one_of(*known: str) -> Callable[[Any], str]:
    return functools.partial(literals.choice, known=known)


def _activation(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        return literals.choice(value, _ACTIVATIONS)
    return value


_Count = Annotated[int, BeforeValidator(functools.partial(literals.whole, least=1))]
_Truth = Annotated[bool, BeforeValidator(literals.truth)]


class Options(pydantic.BaseModel, extra="allow", frozen=True):
    """The options of the run and of its networks. Any other is a setting, for the learner to check.

    Only those that were given count: the library has the defaults.
    """

    __pydantic_extra__: dict[str, Annotated[Any, BeforeValidator(literals.scalar)]]

    steps: _Count = 0
    num_envs: _Count = 1
    processes: _Truth = False
    eval_every: Annotated[int | None, _optional(lambda x: literals.whole(x, 0) or None)] = None
    eval_episodes: _Count = 20
    stop_at: Annotated[float | None, _optional(literals.number)] = None
    decay: _Truth = False
    memory: Annotated[str | None, _optional(_one_of(*_CELLS))] = None
    hidden_sizes: Annotated[list[int], BeforeValidator(literals.sizes)] = []
    activation: Annotated[str | None, _optional(_activation)] = None
    rms_norm: _Truth = False
    init_scale: Annotated[float, BeforeValidator(literals.number)] = 0.0
    normalize: _Truth = False
    magnify_sparse: _Truth = False
    shares_torso: _Truth = False
    encodings: Annotated[str | None, _optional(_one_of("auto", "image", "numbers", "raw"))] = None
    hindsight: Annotated[str | None, _optional(_one_of("future", "final"))] = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _respell_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"expected names and values in braces, got {given!r}")
        return {_plain_name(name): value for name, value in given.items()}

    def given(self) -> dict[str, Any]:
        """The options that were given, by name."""
        return self.model_dump(exclude_unset=True)

    def for_library(self) -> dict[str, Any]:
        """Those of them that describe the networks and the learner."""
        return {name: x for name, x in self.given().items() if name not in _THE_COMMAND_S}


class RunConfig(Task, extra="forbid", frozen=True):
    """What a run trains. A stored one has every option, so that later defaults cannot alter it.

    Attributes:
        init: Where the first policy came from, if it was not new. The run keeps a copy.
    """

    algo: Annotated[str, BeforeValidator(_one_of(*_ALGORITHMS))]
    head: Annotated[str | None, _optional(lambda x: _one_of(*HEADS)(x) if x else None)]
    seed: Annotated[int, BeforeValidator(lambda value: literals.whole(value, 0, _LARGEST_SEED))]
    options: Options
    init: Annotated[str | None, BeforeValidator(lambda value: value or None)] = None

    def for_library(self) -> dict[str, Any]:
        """The options of `factory.build`."""
        return self.options.for_library() | {"head": self.head}

    def with_options(self, options: dict[str, Any]) -> RunConfig:
        return self.model_copy(update={"options": validate(Options, options)})

    def as_json(self) -> dict[str, Any]:
        """The keys of the file. The optional ones are there only if they are in use."""
        return self.model_dump(exclude_defaults=True) | {"options": self.options.given()}

    def write(self, directory: pathlib.Path) -> None:
        text = json.dumps({formats.VERSION_KEY: FORMAT_VERSION, **self.as_json()}, indent=2)
        with files.atomic_path(directory / CONFIG) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """The options in the values of `--set`."""
    changes = {}
    for text in assignments:
        name, equals, value = text.partition("=")
        if not equals or _plain_name(name) in ("", *FLAGS):
            raise UserError(f"--set takes NAME=VALUE for a setting with no flag, got {text!r}.")
        changes[name] = value.strip()
    try:
        return validate(Options, changes).given()
    except ValueError as error:
        raise UserError(f"--set {error} See `tfpolicies train --help`.") from None


def read(directory: pathlib.Path, whole: bool = True) -> RunConfig:
    """The run's config. If `whole`, no option may be missing: a guess could be another network."""
    with blamed(directory):
        data, version = _load(directory)
        config = validate(RunConfig, data)
        config = config.with_options(
            migrations.run_options(config.algo, config.options.given(), version)
        )
        missing = Options.model_fields.keys() - config.options.model_fields_set - {"hindsight"}
        if whole and missing:
            raise ValueError(f"{min(missing)} is missing from the options.")
        return config


def read_task(directory: pathlib.Path) -> Task:
    """The environment, whatever the state of the other keys."""
    with blamed(directory):
        return validate(Task, _load(directory)[0])


@contextlib.contextmanager
def blamed(directory: pathlib.Path) -> Iterator[None]:
    """Marks a block in which a `ValueError` or `TypeError` is about the file."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise UserError(f"{directory / CONFIG}: {error}") from None


def _load(directory: pathlib.Path) -> tuple[dict[str, Any], int]:
    if not (directory / CONFIG).is_file():
        raise UserError(f"{directory} is not a run of `tfpolicies train`: it has no {CONFIG}.")
    return read_json(directory / CONFIG, FORMAT_VERSION)


def read_json(path: pathlib.Path, newest: int) -> tuple[dict[str, Any], int]:
    """A file's keys and values, and apart from them its format version, which may be `newest`."""
    with command.user_input(), formats.reading(path):
        data = json.loads(path.read_bytes(), object_pairs_hook=_each_once)
        if not isinstance(data, dict):
            raise ValueError("expected keys and values in braces")
        stated = literals.whole(data.pop(formats.VERSION_KEY, 1))
        return data, formats.check_version(stated, newest, path)


def _each_once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (first := found.setdefault(key, value)) is not value and first != value:
            raise ValueError(f"it has {key} twice, as {first} and as {value}")
    return found


def _plain_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")
