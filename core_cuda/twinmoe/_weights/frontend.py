"""What converting weights needs of a framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

from twinmoe._declare import Call
from twinmoe._specs import Spec
from twinmoe._weights import Array

# Describes arguments by name. It refuses what is not an array, and arrays on different devices.
Describe = Callable[[dict[str, Array]], dict[str, Spec]]


class Frontend(NamedTuple):
    """
    Attributes:
        xp: torch or jax.numpy.
        cast: to the dtype of that name.
        is_concrete: whether an array's values can be read.
    """

    call: Call[Any]
    describe: Describe[Any]
    xp: Any
    cast: Callable[[Any, str], Any]
    is_concrete: Callable[[Any], bool]
