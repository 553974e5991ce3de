"""Lists the public API. `python -m tools.api` rewrites docs/api.md and the pin.

The pin holds today's names, so that a change to them shows in a review.
"""

import collections
import dataclasses
import importlib
import inspect
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # For the TF-Agents adapters, before TensorFlow loads.

import tfpolicies
from tfpolicies._core import models
from tfpolicies.cli import main

REFERENCE, PIN = "docs/api.md", "tests/testdata/api.txt"
_INTEROP = "tfpolicies.interop.sb3", "tfpolicies.interop.tf_agents"
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Yields):$")


def public_objects() -> Iterator[tuple[str, Any]]:
    """Every public class and function, under the name that users write."""
    members = {name: getattr(tfpolicies, name) for name in tfpolicies.__all__}
    submodules = [each for each in members.values() if inspect.ismodule(each)]
    for module in (tfpolicies, *submodules, *map(importlib.import_module, _INTEROP)):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def signature(function: Any) -> str:
    """Names, kinds and defaults; annotations print differently in each Python version."""
    full = inspect.signature(function)
    kept = [each for each in full.parameters.values() if each.name not in ("self", "cls")]
    bare = [each.replace(annotation=each.empty) for each in kept]
    return str(full.replace(parameters=bare, return_annotation=full.empty))


def call_signature(value: Any) -> str:
    if not inspect.isclass(value):
        return signature(value)
    if hasattr(value, "_fields"):
        return f"({', '.join(value._fields)})"
    ours = (getattr(value.__init__, "__module__", "") or "").startswith("tfpolicies")
    return signature(value.__init__) if ours else ""


def public_bases(cls: type, objects: dict[str, Any]) -> list[type]:
    return [base for base in cls.__mro__[1:] if base in objects.values()]


def members(cls: type, objects: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The methods and properties that we define, but for those that a public base has."""
    skip = {each for base in public_bases(cls, objects) for each in base.__mro__}
    seen = {"build", "call", "get_config", "from_config"}  # Keras's protocol.
    if issubclass(cls, models.Model):
        seen |= {"create_variables", "copy"}  # They only raise.
        # For our other packages alone.
        seen |= {"set_layouts", "list_weights", "traits", "distribution_and_embeddings"}
        seen |= {"map_windows"}
    for base in cls.__mro__:
        for name, value in vars(base).items():
            value = getattr(value, "__func__", value)
            public = name == "__call__" or not name.startswith("_")
            ours = getattr(getattr(value, "fget", value), "__module__", "") or ""
            is_member = inspect.isfunction(value) or isinstance(value, property)
            new = name not in seen and base not in skip
            if public and new and is_member and ours.startswith("tfpolicies"):
                yield name + ("" if isinstance(value, property) else signature(value)), value
            seen.add(name)


def attributes(cls: type) -> list[str]:
    """The names under `Attributes:` in the class's docstring."""
    section = inspect.cleandoc(cls.__doc__ or "").partition("Attributes:\n")[2]
    return re.findall(r"^ {4}(\w+): ", section, re.MULTILINE)


def promises(cls: type, objects: dict[str, Any]) -> set[str]:
    """The class's methods, attributes and settings, each as it follows the class's name."""
    found = [f".{member}" for member, _ in members(cls, objects)]
    found += [f".{attribute}" for attribute in attributes(cls)]
    settings_type = getattr(cls, "settings_type", None)
    for field in dataclasses.fields(settings_type) if settings_type else ():
        found.append(f" setting {field.name}={field.default}")
    return set(found)


def pin() -> list[str]:
    """One line for each name, method, setting and flag, under the class that defines it."""
    objects, lines = dict(public_objects()), []
    for name, value in objects.items():
        lines.append(name + call_signature(value))
        if inspect.isclass(value):
            inherited = [promises(base, objects) for base in public_bases(value, objects)]
            lines += [name + each for each in promises(value, objects).difference(*inherited)]
    for name in main.COMMANDS:
        usage = main.parsers()[name].format_usage()
        lines += [f"tfpolicies {name} {flag}" for flag in re.findall(r"\[?(--[\w-]+)", usage)]
        lines.append(" ".join(["tfpolicies", name, *re.sub(r"\[.*?\]", "", usage).split()[3:]]))
    return sorted(lines)


def method_entries(cls: type, objects: dict[str, Any], homes: dict[Any, str]) -> list[str]:
    """The paragraphs on a class's methods. `homes` has the class under which each first stood.

    Classes that have a method from one private base only refer to that first one.
    """
    parts, shared = [], collections.defaultdict(list)
    for member, function in members(cls, objects):
        name, text = member.partition("(")[0], function.__doc__
        inherited = [getattr(base, name, None).__doc__ for base in public_bases(cls, objects)]
        if not text or text in inherited or "Additional documentation from" in text:
            continue
        if function in homes:
            shared[homes[function]].append(f"`{name}`")
        else:
            homes[function] = cls.__name__
            parts += [f"**`.{member}`**", markdown(text)]
    return [f"For {', '.join(names)}, see `{home}`." for home, names in shared.items()] + parts


def entry(name: str, value: Any) -> list[str]:
    return [f"### {name}", f"`{name}{call_signature(value)}`", markdown(value.__doc__)]


def reference() -> str:
    """The manual's page, from the docstrings."""
    objects = dict(public_objects())
    parts = ["# API reference", "Built from the docstrings by `python -m tools.api`."]
    heading = ""
    homes: dict[Any, str] = {}
    for name, value in objects.items():
        module, _, short = name.rpartition(".")
        if module != heading:
            parts.append(f"## {(heading := module)}")
        parts += entry(short, value)
        if not inspect.isclass(value):
            continue
        if bases := public_bases(value, objects):
            parts.append(f"It has the methods of `{bases[0].__name__}`.")
        parts += method_entries(value, objects, homes)
        settings = getattr(value, "settings_type", None)
        if settings and settings not in objects.values():
            parts += entry(settings.__name__, settings)
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown(docstring: str | None) -> str:
    """Turns the indented sections of a docstring into lists."""
    lines, listing = [], False
    for line in inspect.cleandoc(docstring or "").splitlines():
        if _SECTION.match(line):
            listing, line = True, f"{line}\n"
        elif listing and re.match(r" {4}\S", line):
            line = re.sub(r"^ {4}(\**\w+): ", r"- `\1`: ", line).lstrip()
        elif listing and line.startswith(" "):
            line = f"  {line.lstrip()}"
        elif line:
            listing = False
        lines.append(line)
    return "\n".join(lines)


if __name__ == "__main__":
    root = pathlib.Path(__file__).parent.parent
    (root / REFERENCE).write_text(reference(), encoding="utf-8")
    (root / PIN).write_text("\n".join(pin()) + "\n", encoding="utf-8")
