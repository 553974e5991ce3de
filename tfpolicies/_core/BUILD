load("//tools:defs.bzl", "py_package")

py_package(
    name = "_core",
    visibility = ["//tfpolicies:__subpackages__"],
    deps = [
        "//tfpolicies:base",
        "//tfpolicies/_math",
        "//tfpolicies/_system",
    ],
)
