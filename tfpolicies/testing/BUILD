load("//tools:defs.bzl", "py_package")

py_package(
    name = "testing",
    visibility = ["//tfpolicies:above_layer_7"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/distributions",
        "//tfpolicies/heads",
        "//tfpolicies/networks",
        "//tfpolicies/policies",
        "//tfpolicies/runtimes",
    ],
)
