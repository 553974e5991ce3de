load("//tools:defs.bzl", "py_package")

py_package(
    name = "_math",
    visibility = ["//tfpolicies:__subpackages__"],
    deps = [
        "//tfpolicies:base",
        "//tfpolicies/_system",
    ],
)
