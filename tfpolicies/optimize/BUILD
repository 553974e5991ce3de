load("//tools:defs.bzl", "py_package")

py_package(
    name = "optimize",
    visibility = ["//tfpolicies:above_layer_3"],
    deps = ["//tfpolicies/_core"],
)
