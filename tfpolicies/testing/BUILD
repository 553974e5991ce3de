load("//tools:defs.bzl", "py_package")

py_package(
    name = "testing",
    visibility = ["//tfpolicies:above_layer_7"],
    deps = [
        "//tfpolicies:core",
        "//tfpolicies/policies",
        "//tfpolicies/serving",
    ],
)
