"""Reads logged experience, from wherever it is held, as rows in the order of their episodes.

`source.py` has the way: `tables.py` gives batches of named columns, `names.py` says which are
which, `fields.py` checks them, `piles.py` deals large files into blocks, `rows.py` finds the
episodes, and `order.py` checks that their rows are in order.
"""

from tfpolicies.replay.logs.rows import Logs
from tfpolicies.replay.logs.source import Block, Reader, Source, by_name, read_logs

__all__ = ["Block", "Logs", "Reader", "Source", "by_name", "read_logs"]
