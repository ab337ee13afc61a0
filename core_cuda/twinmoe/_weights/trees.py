"""Tree maps over the weight classes, for code that knows neither framework."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from twinmoe._weights import PYTREES, tree_fields

# Listed ahead, since torch.compile cannot trace `tree_fields`.
_CHILDREN = {pytree: tree_fields(pytree)[0] for pytree in PYTREES}


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if type(tree) is tuple:
        return tuple(map_arrays(function, *each) for each in zip(tree, *others, strict=True))
    if not isinstance(tree, PYTREES):
        return None if tree is None else function(tree, *others)
    children = {
        name: map_arrays(function, *(getattr(each, name) for each in (tree, *others)))
        for name in _CHILDREN[type(tree)]
    }
    node: Any = tree
    return replace(node, **children)


def map_named(
    function: Callable[[str, Any], Any], tree: Any, whole: tuple[type, ...] = (), name: str = ""
) -> Any:
    """A tree map that also passes dotted names. Nodes of the types `whole` count as leaves."""
    if type(tree) is tuple:
        return tuple(map_named(function, t, whole, f"{name}.{n}") for n, t in enumerate(tree))
    if not isinstance(tree, PYTREES) or isinstance(tree, whole):
        return None if tree is None else function(name, tree)
    children = {
        child: map_named(function, getattr(tree, child), whole, join_names(name, child.lstrip("_")))
        for child in _CHILDREN[type(tree)]
    }
    node: Any = tree
    return replace(node, **children)


def by_name(tree: Any, whole: tuple[type, ...] = ()) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_named(found.setdefault, tree, whole)
    return found


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))
