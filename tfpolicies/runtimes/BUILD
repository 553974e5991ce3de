load("//tools:defs.bzl", "py_package")

py_package(
    name = "runtimes",
    visibility = ["//tfpolicies:above_layer_5"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/networks",
        "//tfpolicies/policies",
    ],
)
