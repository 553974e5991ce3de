load("//tools:defs.bzl", "py_package")

# Tests of the whole project: its public API, its stored formats and its manual.
py_package(
    name = "tests",
    all_tests = {
        "data": ["//:manual"] + glob(
            ["**"],
            exclude = [
                "**/*.py",
                "**/__pycache__/**",
                "testdata/**",
            ],
        ),
        "deps": [":tests"],
    },
    tests = {
        "api_test": {"deps": ["//tools"]},
        "manual_test": {"shard_count": 4},
    },
    deps = ["//tfpolicies"],
)
