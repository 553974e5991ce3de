load("//tools:defs.bzl", "py_package")

py_package(
    name = "learners",
    visibility = ["//tfpolicies:above_layer_6"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/bijectors",
        "//tfpolicies/distributions",
        "//tfpolicies/environments",
        "//tfpolicies/heads",
        "//tfpolicies/networks",
        "//tfpolicies/optimize",
        "//tfpolicies/policies",
        "//tfpolicies/replay",
        "//tfpolicies/runs",
        "//tfpolicies/runtimes",
        "//tfpolicies/values",
    ],
)
