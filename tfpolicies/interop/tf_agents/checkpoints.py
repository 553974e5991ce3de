"""Refuses a checkpoint that holds another network's weights where ours now stands."""

from __future__ import annotations

from typing import Any, NoReturn


class StrictRestore:
    """A mixin for a trackable that has all its variables from the start.

    TensorFlow sets aside the weights that an object has no place for, in case it makes them later,
    and `Checkpointer` reports nothing. It has no public hook for that, so this overrides its own.
    """

    @property
    def _deferred_dependencies(self) -> dict[str, Any]:
        return _NothingDeferred()


class _NothingDeferred(dict[str, Any]):
    def setdefault(self, key: str, default: Any = None) -> NoReturn:
        raise ValueError(
            f"This checkpoint holds another network's weights, under {key!r}, where one of "
            "tfpolicies now stands, which would stay untrained. Use a new checkpoint directory. To "
            "keep the weights, restore the old agent and copy them, as docs/tf_agents.md shows."
        )
