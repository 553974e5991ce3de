#!/usr/bin/env bash
# Runs all tests with the python3 on PATH. Arguments go to `bazel test`.
#
# Takes Bazel 7 from PATH, or else installs it from conda-forge. Where neither works it runs
# pytest, unless REQUIRE_BAZEL is set.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/tfpolicies/bazel

is_bazel_7() {
  [[ $("$1" --version 2>/dev/null) == "bazel 7."* ]]
}

find_bazel() {
  local name
  for name in bazel bazelisk "$prefix/bin/bazel"; do
    if is_bazel_7 "$name"; then
      command -v "$name"
      return
    fi
  done
  for name in micromamba mamba conda; do
    command -v "$name" >/dev/null || continue
    echo "Installing Bazel 7 in $prefix with $name." >&2
    if "$name" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
      bazel=7 >&2 && is_bazel_7 "$prefix/bin/bazel"; then
      echo "$prefix/bin/bazel"
      return
    fi
  done
  return 1
}

if bazel=$(find_bazel); then
  # conda-forge's Bazel has no JDK inside; it needs the one in its environment.
  home=$(dirname "$(dirname "$bazel")")
  if [[ -d $home/conda-meta && -d $home/lib/jvm ]]; then
    export JAVA_HOME=$home/lib/jvm
  fi
  if [[ -n ${STOP_BAZEL:-} ]]; then
    trap '"$bazel" shutdown' EXIT
  fi
  "$bazel" test //... "$@"
elif [[ -n ${REQUIRE_BAZEL:-} ]]; then
  echo "No Bazel 7 is on PATH, and micromamba, mamba or conda could not install it." >&2
  exit 1
else
  echo "No Bazel 7 is on PATH or can be installed, so the same tests run with pytest." >&2
  python3 -m pytest tfpolicies tests tools
fi
