load("//tools:defs.bzl", "py_package")

py_package(
    name = "environments",
    visibility = ["//tfpolicies:above_layer_1"],
    deps = ["//tfpolicies/_core"],
)
