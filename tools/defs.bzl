"""The macros behind every BUILD file. They glob, so a new file needs no BUILD change."""

load("@rules_python//python:defs.bzl", "py_library", "py_test")

_LAUNCHER = Label("//tools:launch.py")
_SUITE = Label("//tools:suite.py")
_LIBRARY = Label("//tfpolicies")

# Starting TensorFlow takes as long as many a package's tests, so under `//...` these packages
# share the processes of `pooled_tests`. Any other has a process of its own.
_POOLED = ["tfpolicies"] + ["tfpolicies/" + name for name in [
    "_core",
    "_math",
    "_system",
    "bijectors",
    "cli",
    "distributions",
    "environments",
    "heads",
    "learners",
    "networks",
    "offline",
    "optimize",
    "policies",
    "replay",
    "runs",
    "runtimes",
    "serving",
    "testing",
    "values",
]]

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

def py_tests(data = [], shard_count = 1, tags = [], **attributes):
    """`all_tests`, which runs every `*_test.py` here in one process; and a target for each file.

    Those that would repeat a test are tagged `manual`, so that `//...` leaves them out. All have
    the whole library and `testdata/` in reach.

    Args:
        data: More files for the tests.
        shard_count: How many processes share `all_tests`.
        tags: For every target.
        **attributes: `test_deps`, which are more libraries, and attributes of `py_test`.
    """
    sources = native.glob(["**/*_test.py"])
    testdata = native.glob(["testdata/**"], exclude = ["**/__pycache__/**"], allow_empty = True)
    native.filegroup(name = "test_files", srcs = sources, visibility = ["//tfpolicies:__pkg__"])
    native.filegroup(name = "test_data", srcs = testdata + data, visibility = ["//tfpolicies:__pkg__"])
    for source in sources:
        _test(source[:-len(".py")], [source], [":test_data"], tags = tags + ["manual"], **attributes)
    _test(
        "all_tests",
        [":test_files"],
        [":test_data"],
        shard_count = shard_count,
        tags = tags + (["manual"] if native.package_name() in _POOLED else []),
        **attributes
    )

def pooled_tests(name, shard_count):
    """The tests of all pooled packages. A file stays in one process, which makes its fixtures once.

    Args:
        name: The target's name.
        shard_count: How many processes share the files.
    """
    _test(
        name,
        ["//{}:test_files".format(package) for package in _POOLED],
        ["//{}:test_data".format(package) for package in _POOLED],
        env = {"TEST_SHARD_BY_FILE": "1"},
        shard_count = shard_count,
    )

def _test(name, srcs, data, test_deps = [], env = {}, **attributes):
    py_test(
        name = name,
        srcs = srcs + [_LAUNCHER, _SUITE],
        main = _LAUNCHER,
        deps = [_LIBRARY] + test_deps,
        data = data,
        env = env | {"TEST_FILES": " ".join(["$(rootpaths {})".format(x) for x in srcs])},
        timeout = "long",
        **attributes
    )
