load("//tools:defs.bzl", "py_package")

py_package(
    name = "serving",
    visibility = ["//tfpolicies:above_layer_5"],
    deps = [
        "//tfpolicies:core",
        "//tfpolicies/policies",
    ],
)
