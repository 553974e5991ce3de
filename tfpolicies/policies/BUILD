load("//tools:defs.bzl", "py_package")

py_package(
    name = "policies",
    visibility = ["//tfpolicies:above_layer_4"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/distributions",
        "//tfpolicies/heads",
        "//tfpolicies/networks",
        "//tfpolicies/values",
    ],
)
