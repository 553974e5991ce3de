load("//tools:defs.bzl", "py_package")

py_package(
    name = "interop",
    # TF-Agents needs Keras 2 behind tf.keras from the start of the process.
    env = {"TF_USE_LEGACY_KERAS": "1"},
    visibility = ["//tfpolicies:above_layer_5"],
    deps = [
        "//tfpolicies/_core",
        "//tfpolicies/bijectors",
        "//tfpolicies/environments",
        "//tfpolicies/heads",
        "//tfpolicies/networks",
        "//tfpolicies/policies",
        "//tfpolicies/replay",
        "//tfpolicies/values",
    ],
)

filegroup(
    name = "sb3_samples",
    srcs = glob(["testdata/sb3/ppo.*"]) + [
        "testdata/sb3/own_extractor.zip",
        "testdata/sb3/sac.zip",
    ],
    visibility = ["//tfpolicies/cli:__pkg__"],
)
