"""The macros behind every BUILD file. They glob, so a new file needs no BUILD change."""

load("@rules_python//python:defs.bzl", "py_library", "py_test")

_LAUNCHER = Label("//tools:launch.py")
_LIBRARY = Label("//tfpolicies")

def py_package(name, deps = [], visibility = None, exclude = [], **test_options):
    """A library of the directory's modules, and `py_tests` for its tests.

    Args:
        name: The library's name.
        deps: The packages that it imports. //tools:structure_test holds the imports to these.
        visibility: Who may depend on it.
        exclude: Modules to leave out of the library.
        **test_options: Passed to `py_tests`.
    """
    py_library(
        name = name,
        srcs = native.glob(["**/*.py"], exclude = ["**/*_test.py", "testdata/**"] + exclude),
        deps = deps,
        visibility = visibility,
    )
    py_tests(**test_options)

def py_tests(all_tests = {}, tests = {}):
    """A `py_test` for each `*_test.py`, with the whole library and `testdata/` in reach.

    Args:
        all_tests: `py_test` attributes for every test here, such as `{"env": {"A": "1"}}`.
        tests: Attributes by test name, such as `{"sac_test": {"shard_count": 2}}`. They
            override `all_tests`, except that `deps`, `data` and `env` add up.
    """
    sources = {source[:-len(".py")]: source for source in native.glob(["**/*_test.py"])}
    for name in tests:
        if name not in sources:
            fail("tests names {}, but there is no {}.py".format(name, name))
    testdata = native.glob(["testdata/**"], exclude = ["**/__pycache__/**"], allow_empty = True)
    for name, source in sources.items():
        options = {"data": testdata, "deps": [_LIBRARY], "env": {}, "timeout": "long"}
        for key, value in all_tests.items() + tests.get(name, {}).items():
            if key in ("data", "deps"):
                value = options[key] + value
            options[key] = options[key] | value if key == "env" else value
        options["env"] = options["env"] | {"TEST_FILE": "$(rootpath :{})".format(source)}
        py_test(name = name, srcs = [source, _LAUNCHER], main = _LAUNCHER, **options)
