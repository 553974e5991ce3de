"""LiteRT: converting to it, and rewriting its files for microcontrollers and for int8."""

from typing import TYPE_CHECKING

from tfpolicies._system import lazy as _lazy

if TYPE_CHECKING:
    from tfpolicies.runtimes.litert.writing import export_litert

__all__ = ["export_litert"]

__getattr__ = _lazy.loader(__name__, {"export_litert": "writing"})
