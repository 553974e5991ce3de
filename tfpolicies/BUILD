load("@rules_python//python:defs.bzl", "py_library")
load("//tools:defs.bzl", "pooled_tests", "py_package")

# The whole library, and the one target for other workspaces. Its third-party packages come from
# the Python toolchain's environment.
py_library(
    name = "tfpolicies",
    srcs = ["__main__.py"],
    data = ["py.typed"],
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = [
        ":base",
        "//tfpolicies/_core",
        "//tfpolicies/bijectors",
        "//tfpolicies/cli",
        "//tfpolicies/distributions",
        "//tfpolicies/environments",
        "//tfpolicies/heads",
        "//tfpolicies/interop",
        "//tfpolicies/learners",
        "//tfpolicies/networks",
        "//tfpolicies/offline",
        "//tfpolicies/optimize",
        "//tfpolicies/policies",
        "//tfpolicies/replay",
        "//tfpolicies/runs",
        "//tfpolicies/runtimes",
        "//tfpolicies/serving",
        "//tfpolicies/testing",
        "//tfpolicies/values",
    ],
)

# The modules in this directory, which every package builds on.
py_package(
    name = "base",
    exclude = ["__main__.py"],
    visibility = [":__subpackages__"],
    deps = ["//tfpolicies/_system"],
)

pooled_tests(
    name = "pooled_tests",
    shard_count = 4,
)

# A package is visible only to the layers above its own.
package_group(
    name = "above_layer_1",
    includes = [":above_layer_2"],
    packages = ["//tfpolicies/distributions"],
)

package_group(
    name = "above_layer_2",
    includes = [":above_layer_3"],
    packages = [
        "//tfpolicies/heads",
        "//tfpolicies/optimize",
        "//tfpolicies/values",
    ],
)

package_group(
    name = "above_layer_3",
    includes = [":above_layer_4"],
    packages = ["//tfpolicies/policies"],
)

package_group(
    name = "above_layer_4",
    includes = [":above_layer_5"],
    packages = [
        "//tfpolicies/interop",
        "//tfpolicies/runtimes",
    ],
)

package_group(
    name = "above_layer_5",
    includes = [":above_layer_6"],
    packages = [
        "//tfpolicies/learners",
        "//tfpolicies/offline",
        "//tfpolicies/serving",
    ],
)

package_group(
    name = "above_layer_6",
    includes = [":above_layer_7"],
    packages = ["//tfpolicies/testing"],
)

package_group(
    name = "above_layer_7",
    includes = [":above_layer_8"],
    packages = ["//tfpolicies/cli"],
)

package_group(
    name = "above_layer_8",
    packages = ["//tfpolicies"],
)
