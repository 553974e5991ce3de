"""Looks a path up in a nest."""

from tfpolicies.specs import Nest, Path


def at(nest: Nest, path: Path) -> Nest:
    """The leaf or the branch at the path."""
    for key in path:
        nest = nest[key]
    return nest
