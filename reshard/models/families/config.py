"""A Hugging Face config, read with the types that its keys should have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from reshard.errors import ReshardError
from reshard.text import brief

ConfigValues = Mapping[str, Any]  # as a config.json has them
Switch = bool | str  # fixed for a family, or the key of the config that decides

_MAX_NUMBER = 2**63  # far beyond any model, and small enough for arithmetic in floats
_MAX_COUNT = 10_000  # of layers or experts: a damaged config must not make us list billions of names


@dataclass(frozen=True)
class Config:
    values: ConfigValues
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers takes for a key that is left out

    def get(self, *keys: str) -> Any:
        """The value of the first key that is set. A key that is set to null has no default."""
        given = [self.values[key] for key in keys if key in self.values] or map(self.defaults.get, keys)
        return next((value for value in given if value is not None), None)

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(*keys)
        if value is None and default is not None:
            return default
        if value is None:
            raise ReshardError(f"The config lacks {' or '.join(keys)}. Give the model's own config.json with --config.")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < _MAX_NUMBER:
            raise _wrong(keys[0], value, f"a whole number from {least} up")
        return value

    def count(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """A number of layers or experts."""
        if (value := self.size(*keys, default=default, least=least)) > _MAX_COUNT:
            raise _wrong(keys[0], value, f"at most {_MAX_COUNT:,}")
        return value

    def number(self, *keys: str, default: float, positive: bool = False) -> float:
        value = self.get(*keys)
        if value is None:
            return default
        least = 1 / _MAX_NUMBER if positive else -_MAX_NUMBER
        if type(value) not in (int, float) or not least < value < _MAX_NUMBER:
            raise _wrong(keys[0], value, "a number above 0" if positive else "a number")
        return float(value)

    def on(self, switch: Switch) -> bool:
        value = switch if isinstance(switch, bool) else self.get(switch)
        if value not in (True, False, None):
            raise _wrong(str(switch), value, "true or false, with no quotes")
        return bool(value)

    def listed(self, key: str) -> list[Any] | None:
        if not isinstance(value := self.get(key), list | tuple | None):
            raise _wrong(key, value, "a list")
        return None if value is None else list(value)

    def of_layer(self, key: str, layer: int) -> Any:
        """An item of a list that has one for each layer, or None if there is no such list."""
        items = self.listed(key)
        if items and layer >= len(items):
            raise _wrong(key, items, "a list with an item for each layer")
        return items[layer] if items else None

    def table(self, *keys: str) -> Config:
        """A part such as ``vision_config``. It is empty if the config has none."""
        if not isinstance(value := self.get(*keys), Mapping | None):
            raise _wrong(keys[0], value, "a table")
        return Config(value or {})

    def rope(self) -> Config:
        """The rotary embedding, with the keys of transformers 5 whichever release wrote the config."""
        newer, scaling = self.table("rope_parameters"), self.table("rope_scaling")
        given = scaling if scaling.values else newer  # of both, transformers takes the older key
        values = {**newer.table("full_attention").values, **(given.table("full_attention").values or given.values)}
        values = values or self.defaults.get("rope_parameters", {})
        older = {key: self.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        return Config(values, {"rope_type": values.get("type", "default"), **older})


def _wrong(key: str, value: object, expected: str) -> ReshardError:
    return ReshardError(f"The config has {key} = {brief(value)}, which must be {expected}. Correct the config.")
