load("//tools:defs.bzl", "py_package")

py_package(
    name = "_system",
    visibility = ["//tfpolicies:__subpackages__"],
)
