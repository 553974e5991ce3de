load("@rules_python//python:defs.bzl", "py_library")
load(":defs.bzl", "py_tests")

exports_files([
    "launch.py",
    "suite.py",
])

py_library(
    name = "tools",
    srcs = [
        "api.py",
        "count_results.py",
        "structure.py",
    ],
    visibility = ["//tests:__pkg__"],
    deps = ["//tfpolicies"],
)

# structure_test looks for files that no target knows, so it reads the checkout and is never cached.
py_tests(
    data = ["//:WORKSPACE"],
    tags = [
        "external",
        "local",
    ],
    test_deps = [":tools"],
)
