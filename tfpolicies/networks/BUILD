load("//tools:defs.bzl", "py_package")

py_package(
    name = "networks",
    visibility = ["//tfpolicies:above_layer_1"],
    deps = ["//tfpolicies/_core"],
)
