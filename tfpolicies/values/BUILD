load("//tools:defs.bzl", "py_package")

py_package(
    name = "values",
    visibility = ["//tfpolicies:above_layer_3"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/bijectors",
        "//tfpolicies/distributions",
        "//tfpolicies/networks",
    ],
)
