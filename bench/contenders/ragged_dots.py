"""The grouped matmuls on which the JAX baselines run bfloat16 experts."""

from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

RAGGED_DOTS = {"ragged_dot": "jax.lax", "tokamax": "tokamax"}  # a contender, and its module


def load_ragged_dot(contender: str) -> Callable[..., Any]:
    dot: Callable[..., Any] = import_module(RAGGED_DOTS[contender]).ragged_dot
    return dot


def keep_installed(contenders: Iterable[str]) -> list[str]:
    return [name for name in contenders if name != "tokamax" or find_spec("tokamax")]
