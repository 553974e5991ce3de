"""Adapters to other libraries. Each submodule needs its own library; this package needs none."""
