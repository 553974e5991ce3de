exports_files([
    "LICENSE",
    "WORKSPACE",
])

# Read and run by the tests in //tests.
filegroup(
    name = "manual",
    srcs = glob(
        [
            "*.md",
            "benchmarks/**",
            "docs/**",
            "examples/**",
        ],
        exclude = ["**/__pycache__/**"],
    ) + [
        "LICENSE",
        "pyproject.toml",
    ],
    visibility = ["//:__subpackages__"],
)
