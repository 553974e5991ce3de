load("//tools:defs.bzl", "py_package")

py_package(
    name = "distributions",
    visibility = ["//tfpolicies:above_layer_2"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/bijectors",
    ],
)
