load("//tools:defs.bzl", "py_package")

py_package(
    name = "runs",
    visibility = ["//tfpolicies:above_layer_1"],
    deps = ["//tfpolicies/_system"],
)
