load("//tools:defs.bzl", "py_package")

py_package(
    name = "serving",
    visibility = ["//tfpolicies:above_layer_6"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/runtimes",
    ],
)
