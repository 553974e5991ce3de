"""Says what to do when TF-Agents is missing or cannot run."""

import importlib.util
import os

_FLAG = "TF_USE_LEGACY_KERAS"
_SET_FLAG = (
    f"Run `export {_FLAG}=1` before starting Python, or put "
    f'`os.environ["{_FLAG}"] = "1"` above all other imports. '
    "tfpolicies itself goes on using Keras 3."
)
_INSTALL = (
    "Run `make tf-agents` in a checkout of tfpolicies, or:\n"
    "    pip install cloudpickle gin-config gym==0.23.0 pillow pygame-ce six wrapt\n"
    "    pip install --no-deps tf-agents==0.19.0\n"
    "A plain `pip install tf-agents` would downgrade TensorFlow Probability."
)


def check() -> None:
    """Raises `ImportError` unless TF-Agents is installed and `tf.keras` is Keras 2."""
    for module in ("tf_agents", "gin", "gym"):
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(
                f"TF-Agents is not fully installed: there is no module {module!r}. "
                f"{_INSTALL}\nThen: {_SET_FLAG}",
                name=module,
            )
    # The variable comes first, because looking at tf.keras fixes it for the process.
    if os.environ.get(_FLAG) not in ("1", "true", "True"):
        raise ImportError(f"TF-Agents needs Keras 2 behind tf.keras. {_SET_FLAG}")

    import tensorflow as tf

    if not tf.keras.layers.Layer.__module__.startswith("tf_keras"):
        raise ImportError(f"{_FLAG} was set too late: tf.keras is already Keras 3. {_SET_FLAG}")
