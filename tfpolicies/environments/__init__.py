"""Adapters and wrappers for Gymnasium and `gym` environments."""
