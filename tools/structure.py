"""Finds what Bazel would let pass: bad imports, private names, full folders, tests never run.

Python resolves imports at run time, where every test has the whole library, so the imports of
each package are compared with its BUILD file by reading both.
"""

import ast
import collections
import graphlib
import os
import pathlib
import re
from collections.abc import Iterator

_LIBRARY = "tfpolicies"
_BASE = "base"  # The target of the modules directly in the library's directory.
# The root's lazy names and the command's entry point stand above all packages.
_ENTRY_POINTS = ("__init__.py", "__main__.py")
_COMPAT = ("_system", "compat.py")  # The one module that may use other projects' private names.
_NAMED_TUPLE_METHODS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
MOST_MODULES = 16  # In one folder, with its `__init__.py`.
_PRIVATE_MODULES = re.compile(r"(tensorflow(_probability)?|keras)\.(\w+\.)?(python|src)\b")


def layering_problems(root: pathlib.Path) -> list[str]:
    """Each import of a package that is not among the importer's `deps`, or theirs."""
    library = root / _LIBRARY
    deps = {build.parent.name: _declared_deps(build) for build in library.glob("*/BUILD")}
    if (library / "BUILD").is_file():
        deps[_BASE] = _declared_deps(library / "BUILD")
    homes = _lazy_homes(library / "__init__.py")
    problems = []
    for path in sorted(library.rglob("*.py")):
        parts = path.relative_to(library).parts
        if path.name.endswith("_test.py") or parts[0] in _ENTRY_POINTS or "testdata" in parts:
            continue
        package = parts[0] if len(parts) > 1 else _BASE
        if package != _BASE and package not in deps:
            problems.append(f"{_LIBRARY}/{package} has no BUILD file")
            continue
        allowed = _reachable(package, deps)
        for line, name in _used_names(path, parts):
            first = name.partition(".")[0]
            home = homes.get(first, first).partition(".")[0]
            if (library / home).is_dir() and home not in allowed:
                problems.append(
                    f"{path.relative_to(root).as_posix()}:{line} uses {_LIBRARY}.{home}, "
                    f"which is not among the deps of {package}"
                )
    return problems


def import_cycle(root: pathlib.Path) -> list[str]:
    """Modules that import each other in a circle, if any do. Late imports and types' count too."""
    modules = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in _modules(root)
    }
    imports: dict[str, set[str]] = {name: set() for name in modules}
    for name, path in modules.items():
        for _, used in _used_names(path, path.relative_to(root / _LIBRARY).parts):
            candidates = f"{_LIBRARY}.{used}", f"{_LIBRARY}.{used}".rpartition(".")[0]
            imports[name].update([each for each in candidates if each in modules][:1])
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


def full_folders(root: pathlib.Path) -> list[str]:
    """Each folder of the library that has more than `MOST_MODULES` modules."""
    counts = collections.Counter(path.parent.relative_to(root) for path in _modules(root))
    return [
        f"{folder.as_posix()} has {n} modules" for folder, n in counts.items() if n > MOST_MODULES
    ]


def privacy_problems(root: pathlib.Path) -> list[str]:
    """Each use of an underscore name that the using module does not itself define.

    That covers other projects too. A subclass may also use, through `self`, a name of its package.
    """
    library = root / _LIBRARY
    trees = {path: _parse(path) for path in _modules(root) if path != library.joinpath(*_COMPAT)}
    own = {path: set(defined_names(tree)) for path, tree in trees.items()}
    in_package: dict[str, set[str]] = collections.defaultdict(set)
    for path, names in own.items():
        in_package[path.relative_to(library).parts[0]] |= names
    importable = {path.name for path in library.iterdir()} | _NAMED_TUPLE_METHODS
    return [
        f"{path.relative_to(root).as_posix()}:{line} uses {name}, which is private elsewhere"
        for path, tree in trees.items()
        for line, name, is_inherited in _private_uses(tree)
        if name not in importable
        and name
        not in (in_package[path.relative_to(library).parts[0]] if is_inherited else own[path])
    ]


def defined_names(tree: ast.AST) -> Iterator[str]:
    """The functions, classes, variables and attributes that the code defines."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) == "self":
                yield node.attr


def _private_uses(tree: ast.AST) -> Iterator[tuple[int, str, bool]]:
    """The line and name of each, and whether an object reads it from itself."""
    for node in ast.walk(tree):
        names, is_inherited = [], False
        if isinstance(node, ast.Attribute):
            names, is_inherited = [node.attr], ast.unparse(node.value) in ("self", "cls", "super()")
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = [
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
            ]
            yield from (
                (node.lineno, path, False) for path in paths if _PRIVATE_MODULES.match(path)
            )
            names = [part for path in paths for part in path.split(".")]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            names = [each.value for each in node.args[1:2] if isinstance(each, ast.Constant)]
        for name in names:
            if re.match(r"_[^_]|__internal__", name):
                yield node.lineno, name, is_inherited


def unrun_tests(root: pathlib.Path) -> list[str]:
    """Each test file that has no target, no main, or a name that the macros do not match."""
    problems = []
    for path in _python_files(root):
        name = path.relative_to(root).as_posix()
        if path.name.startswith("test_") and not path.name.endswith("_test.py"):
            problems.append(f"{name} has no target: name it *_test.py")
        if not path.name.endswith("_test.py"):
            continue
        build = next(d / "BUILD" for d in path.parents if d == root or (d / "BUILD").is_file())
        if not (build.is_file() and _calls(_parse(build), "py_package", "py_tests")):
            problems.append(f"{name} has no target: its BUILD file must call py_tests")
        guards = [
            node
            for node in _parse(path).body
            if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        ]
        if not any(_calls(guard, "main") for guard in guards):
            problems.append(f"{name} has no main: it must end by calling absltest.main()")
    return problems


def _modules(root: pathlib.Path) -> list[pathlib.Path]:
    found = sorted((root / _LIBRARY).rglob("*.py"))
    return [x for x in found if not x.name.endswith("_test.py") and "testdata" not in x.parts]


def _python_files(root: pathlib.Path) -> Iterator[pathlib.Path]:
    ignored = {root / line for line in (root / ".bazelignore").read_text().split()}
    for directory, children, names in os.walk(root):
        here = pathlib.Path(directory)
        children[:] = sorted(
            child
            for child in children
            if not child.startswith(".")
            and here / child not in ignored
            and not (here / child / "pyvenv.cfg").exists()
        )
        yield from (here / name for name in sorted(names) if name.endswith(".py"))


def _parse(path: pathlib.Path) -> ast.Module:
    return ast.parse(path.read_bytes(), str(path))


def _calls(tree: ast.AST, *names: str) -> list[ast.Call]:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if ast.unparse(call.func).rpartition(".")[2] in names]


def _declared_deps(build: pathlib.Path) -> set[str]:
    return {
        label.replace(":", "/").rpartition("/")[2]
        for call in _calls(_parse(build), "py_package")
        for keyword in call.keywords
        if keyword.arg == "deps"
        for label in ast.literal_eval(keyword.value)
    }


def _reachable(package: str, deps: dict[str, set[str]]) -> set[str]:
    found = {package}
    while more := {dep for name in found for dep in deps.get(name, ())} - found:
        found |= more
    return found


def _lazy_homes(init: pathlib.Path) -> dict[str, str]:
    """The module behind each name that the library's root loads on first use."""
    for node in _parse(init).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_HOMES":
            return ast.literal_eval(node.value)
    raise ValueError(f"{init} does not define _HOMES.")


def _used_names(path: pathlib.Path, parts: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    """The line and `x` of each import or use of `tfpolicies.x`, also inside functions."""
    for node in ast.walk(_parse(path)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = (_LIBRARY, *parts)[: -node.level] if node.level else ()
            module = [node.module] if node.module else []
            names = [".".join([*base, *module, alias.name]) for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names = [f"{node.value.id}.{node.attr}"]
        else:
            continue
        for name in names:
            if name.startswith(f"{_LIBRARY}."):
                yield node.lineno, name.partition(".")[2]
