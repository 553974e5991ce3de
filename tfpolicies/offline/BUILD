load("//tools:defs.bzl", "py_package")

py_package(
    name = "offline",
    visibility = ["//tfpolicies:above_layer_6"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/distributions",
        "//tfpolicies/networks",
        "//tfpolicies/policies",
        "//tfpolicies/replay",
        "//tfpolicies/values",
    ],
)
