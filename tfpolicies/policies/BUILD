load("//tools:defs.bzl", "py_package")

py_package(
    name = "policies",
    visibility = ["//tfpolicies:above_layer_4"],
    deps = [
        "//tfpolicies:core",
        "//tfpolicies/distributions",
        "//tfpolicies/heads",
        "//tfpolicies/networks",
    ],
)
