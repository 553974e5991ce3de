"""Warnings about things that still work."""

import functools
import logging

_logger = logging.getLogger("tfpolicies")


@functools.cache
def warn_once(message: str) -> None:
    """Logs the warning, unless this process has logged it before."""
    _logger.warning(message)
