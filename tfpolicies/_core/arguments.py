"""Names that have moved to `calls.py`."""

from typing import Any

from tfpolicies._core.calls import Call, as_batch_shape

__all__ = ["Arguments", "Call", "as_batch_shape"]


def Arguments(*spaces: Any) -> tuple[Any, ...]:
    """Use `Model.set_layouts`."""
    return spaces
