"""Typed access to a JSON config, with errors that name the file and the key."""

import json
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from twinmoe._checkpoints.files import Files, parse_object, read_json_text
from twinmoe._specs import check_choice, check_range
from twinmoe._weights.formats import check_width


@dataclass(frozen=True)
class Config:
    """One JSON object. Null counts as missing, and a key without a default is required.

    `origin` precedes a key in errors: "folder/config.json: text_config." `origins` has that of
    each key which came from elsewhere.
    """

    values: dict[str, Any]
    origin: str
    origins: Mapping[str, str] = field(default_factory=dict)
    # Every matrix of a model asks for the same ones.
    _sections: dict[str, "Config"] = field(default_factory=dict, init=False, compare=False)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def label(self, key: str) -> str:
        return self.origins.get(key, self.origin) + key

    def overridden_by(self, other: "Config") -> "Config":
        origins = {**self.origins, **dict.fromkeys(other.values, other.origin)}
        return Config(self.values | other.values, self.origin, origins)

    def _get(self, key: str, default: object, kinds: tuple[type, ...], wanted: str) -> Any:
        if (value := self.values.get(key)) is None and (value := default) is None:
            raise ValueError(f"{self.label(key)} is missing")
        if type(value) not in kinds:
            raise ValueError(f"{self.label(key)} must be {wanted}, not {json.dumps(value):.60}")
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, (bool,), "true or false"))

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not abs(value) <= sys.float_info.max:
            raise ValueError(f"{self.label(key)} must be finite, not {value}")
        return float(value)

    def integer(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self._get(key, default, (int, float), "an integer")
        check_range(self.label(key), value, low, high)
        if value != int(value):
            raise ValueError(f"{self.label(key)} must be an integer, not {value}")
        return int(value)

    def among(self, key: str, supported: Collection[int], default: int | None = None) -> int:
        value = self._get(key, default, (int, float), "an integer")
        check_choice(f"{self.label(key)} is not supported: it", value, supported)
        return int(value)

    def width(self, key: str) -> int:
        value = self._get(key, None, (int, float), "an integer")
        check_width(self.label(key), value)
        return int(value)

    def word(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (str,), "a string")).strip().lower()

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self.word(key, default)
        check_choice(f"{self.label(key)} is not supported: it", value, supported)
        return value

    def strings(self, key: str) -> list[str]:
        return [str(value) for value in self._get(key, None, (list,), "a list")]

    def section(self, key: str) -> "Config":
        if key not in self._sections:
            values = self._get(key, None, (dict,), "an object")
            self._sections[key] = Config(values, f"{self.label(key)}.")
        return self._sections[key]

    def sections(self, key: str) -> list["Config"]:
        listed = self._get(key, None, (list,), "a list")
        entries = Config({f"[{n}]": entry for n, entry in enumerate(listed)}, self.label(key))
        return [entries.section(index) for index in entries.values]

    def refuse(self, key: str, feature: str) -> None:
        """Raises if the key turns on a feature that would change the result."""
        if self.values.get(key):
            raise ValueError(f"{self.label(key)} asks for {feature}, which is not supported")


def read_config(files: Files, file: str) -> Config:
    path = files.fetch(file)
    return Config(parse_object(read_json_text(path), str(path)), f"{path}: ")


def find_config(files: Files, file: str) -> Config | None:
    try:
        return read_config(files, file)
    except FileNotFoundError:
        return None


def read_model_configs(files: Files) -> tuple[Config, Config]:
    """The language model's config, and the whole model's, in which it may be nested."""
    outer = read_config(files, "config.json")
    return outer.section("text_config") if "text_config" in outer else outer, outer
