load("//tools:defs.bzl", "py_package")

# Tests of the whole project: its public API, its stored formats and its manual.
py_package(
    name = "tests",
    data = ["//:manual"],
    env = {"TF_USE_LEGACY_KERAS": "1"},
    shard_count = 2,
    test_deps = [
        ":tests",
        "//tools",
    ],
    deps = ["//tfpolicies"],
)
