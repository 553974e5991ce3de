load("//tools:defs.bzl", "py_package")

py_package(
    name = "bijectors",
    visibility = ["//tfpolicies:above_layer_1"],
    deps = ["//tfpolicies/_core"],
)
