"""Writes the C++ header that lists the ops which twinmoe/_ops declares, with their parameters.

The build runs `python -I -S -B generate_declarations.py HEADER`. With those flags it imports this
source tree and never an installed twinmoe, so the declarations may use the standard library alone.
"""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, get_args
from unittest.mock import Mock

if TYPE_CHECKING:
    from twinmoe._declare import Op

HEADER = """\
// Generated from twinmoe/_ops by api/generate_declarations.py.
#pragma once

#include <array>
#include <string_view>

#define TWINMOE_FOR_EACH_OP(X) {ops}

namespace twinmoe::declared {{

struct Parameter {{
  std::string_view name;
  bool optional;
}};

// Follows an op's name in a framework's programs; see twinmoe/_weights/formats.py.
inline constexpr std::string_view kOverload = ".{overload}";

// Sorted: every parameter's name, and every scope and remainder that one can be split into.
inline constexpr std::string_view kWords[] = {{{words}}};

{parameters}

}}  // namespace twinmoe::declared
"""


def declared_ops() -> dict[str, "Op"]:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    sys.modules["twinmoe._native"] = Mock()  # which is about to be built
    importlib.import_module("twinmoe._ops")
    from twinmoe._declare import OPS

    return OPS


def parameters(op: "Op") -> dict[str, dict[str, bool]]:
    """For the arrays and for the options: each name, in a call's order, and if it may be None."""
    return {
        "arrays": op.operands | dict.fromkeys((*op.results, "scratch"), False),
        "options": {name: type(None) in get_args(kind) for name, kind in op.options.items()},
    }


def splits(name: str) -> Iterator[str]:
    """shared_up_codes is also read as up_codes within shared_, and as codes after up_."""
    parts = name.split("_")
    for first in range(len(parts)):
        yield "_".join(parts[first:])
        yield from ("_".join(parts[first:end]) + "_" for end in range(first + 1, len(parts)))


def write_header(ops: dict[str, "Op"], path: Path) -> None:
    words, lists = {""}, []
    for op in ops.values():
        for kind, names in parameters(op).items():
            words.update(word for name in names for word in splits(name))
            rows = ", ".join(f'{{"{name}", {str(flag).lower()}}}' for name, flag in names.items())
            array = f"std::array<Parameter, {len(names)}> {op.name}_{kind}"
            lists.append(f"inline constexpr {array}{{{{{rows}}}}};")
    text = HEADER.format(
        overload=importlib.import_module("twinmoe._weights.formats").OVERLOAD,
        ops=" ".join(f"X({name})" for name in ops),
        words=", ".join(f'"{word}"' for word in sorted(words)),
        parameters="\n".join(lists),
    )
    if not path.exists() or path.read_text() != text:  # a new time stamp would recompile api/
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


if __name__ == "__main__":
    write_header(declared_ops(), Path(sys.argv[1]))
