load("//tools:defs.bzl", "py_package")

py_package(
    name = "cli",
    data = ["//tfpolicies/interop:sb3_samples"],
    visibility = ["//tfpolicies:above_layer_8"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/bijectors",
        "//tfpolicies/distributions",
        "//tfpolicies/environments",
        "//tfpolicies/heads",
        "//tfpolicies/interop",
        "//tfpolicies/learners",
        "//tfpolicies/networks",
        "//tfpolicies/offline",
        "//tfpolicies/optimize",
        "//tfpolicies/policies",
        "//tfpolicies/replay",
        "//tfpolicies/runs",
        "//tfpolicies/runtimes",
        "//tfpolicies/serving",
        "//tfpolicies/testing",
        "//tfpolicies/values",
    ],
)
