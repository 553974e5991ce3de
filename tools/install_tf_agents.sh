#!/bin/sh
# Installs TF-Agents beside tfpolicies. Usage: tools/install_tf_agents.sh [PYTHON]
#
# A plain `pip install tf-agents` would downgrade TensorFlow Probability and typing-extensions,
# so its dependencies are named here and its own pins are skipped.
set -eu
python=${1:-python3}
"$python" -m pip install --quiet cloudpickle gin-config gym==0.23.0 pillow pygame-ce six wrapt
"$python" -m pip install --quiet --no-deps tf-agents==0.19.0
