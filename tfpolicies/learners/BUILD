load("//tools:defs.bzl", "py_package")

py_package(
    name = "learners",
    visibility = ["//tfpolicies:above_layer_6"],
    deps = [
        "//tfpolicies:core",
        "//tfpolicies/bijectors",
        "//tfpolicies/distributions",
        "//tfpolicies/networks",
        "//tfpolicies/optimize",
        "//tfpolicies/policies",
        "//tfpolicies/replay",
        "//tfpolicies/serving",
        "//tfpolicies/values",
    ],
)
