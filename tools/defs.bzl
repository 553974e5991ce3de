"""The macros behind every BUILD file. They glob, so a new file needs no BUILD change."""

load("@rules_python//python:defs.bzl", "py_library", "py_test")

_LAUNCHER = Label("//tools:launch.py")
_SUITE = Label("//tools:suite.py")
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

def py_tests(data = [], test_deps = [], shard_count = 1, tags = [], **attributes):
    """`all_tests`, which runs every `*_test.py` here in one process; and a target for each file.

    Those are tagged `manual`, so that `//...` leaves them out. All have the whole library and
    `testdata/` in reach.

    Args:
        data: More files for the tests.
        test_deps: More libraries for them.
        shard_count: How many processes share `all_tests`. Each should take a minute or two.
        tags: For every target.
        **attributes: More attributes of `py_test`, such as `env`.
    """
    sources = native.glob(["**/*_test.py"])
    testdata = native.glob(["testdata/**"], exclude = ["**/__pycache__/**"], allow_empty = True)
    env = attributes.pop("env", {})
    targets = [(source[:-len(".py")], [source], 1, ["manual"]) for source in sources]
    for name, srcs, shards, own_tags in targets + [("all_tests", sources, shard_count, [])]:
        py_test(
            name = name,
            srcs = srcs + [_LAUNCHER, _SUITE],
            main = _LAUNCHER,
            deps = [_LIBRARY] + test_deps,
            data = testdata + data,
            env = env | {"TEST_FILES": " ".join(["$(rootpath :{})".format(x) for x in srcs])},
            shard_count = shards,
            tags = tags + own_tags,
            timeout = "long",
            **attributes
        )
