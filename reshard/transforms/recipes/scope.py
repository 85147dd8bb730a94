"""What the names in a recipe's expressions stand for."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError
from reshard.sharding.box import ceil_div
from reshard.text import brief, suggest
from reshard.transforms.padding import unpadded
from reshard.transforms.patterns import Pattern
from reshard.transforms.recipes.expressions import Interpreter, Lazy

Configs = Mapping[str, Mapping[str, Any]]  # by where each comes from; the first that has a key wins
Size = int | str


def is_whole_config(given: Mapping[str, Any]) -> bool:
    """Whether ``--config`` is a model's whole config, and not a few settings."""
    return "model_type" in given and ("hidden_size" in given or "text_config" in given)


class Scope:
    """A recipe's own values, then the keys of the configs. Each is worked out when first used."""

    def __init__(
        self,
        values: Mapping[str, Any],
        configs: Configs,
        source: Checkpoint,
        *,
        reverse: bool,
        overridden: Collection[str] = (),
    ) -> None:
        self.overridden = overridden  # the values that a recipe has set anew, after the one that it extends
        self._values, self.configs, self._source = values, configs, source
        self._known: dict[str, Any] = {"reverse": reverse}
        self._under_way: set[str] = set()
        self.sizes_read: dict[str, str] = {}  # for messages
        self.assumed: dict[str, Any] = {}
        functions: dict[str, Any] = {
            "given": self._given,
            "agreed": self._agreed,
            "within": self._within,
            "enabled": lambda *keys: [key for key in keys if any(value for _, _, value in self._found(key))],
            "has": lambda *patterns: any(True for _ in self._matches(*patterns)),
            "shape": lambda *patterns: list(self._tensor(*patterns).shape),
            "dtype": lambda *patterns: self._tensor(*patterns).dtype.name,
            "numbers": self._numbers,
            "round_up": lambda number, multiple: ceil_div(number, multiple) * multiple,
        }
        self._evaluate = cache(Interpreter(self._look_up, functions).evaluate)  # a step asks again for each tensor

    def value(self, form: Any) -> Any:
        """Strings are expressions, also inside lists and tables. A table leaves out what comes to None."""
        if isinstance(form, str):
            return self._evaluate(form)
        if isinstance(form, Mapping):
            return {key: value for key, inner in form.items() if (value := self.value(inner)) is not None}
        if isinstance(form, list | tuple):
            return [self.value(inner) for inner in form]
        return form

    def size(self, form: Size, least: int = 1) -> int:
        value = self.value(form)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least:
            raise InvalidError(f"{brief(form)} comes to {brief(value)}, and must be a whole number from {least} up.")
        return value

    def _look_up(self, name: str) -> Any:
        if name not in self._known:
            if name in self._under_way:
                raise ReshardError(f"The value {name!r} depends on itself. For a config's key, write given({name!r}).")
            self._under_way.add(name)
            self._known[name] = self.value(self._values[name]) if name in self._values else self._given(name)
            self._under_way.remove(name)
        return self._known[name]

    def _found(self, *keys: str) -> Iterator[tuple[str, str, Any]]:
        """(config, key, value) wherever a key is set. A dot in a key leads into a table."""
        for label, config in self.configs.items():
            for key in keys:
                value: Any = config
                for part in str.split(key, "."):
                    value = value.get(part) if isinstance(value, Mapping) else None
                if isinstance(value, str) and value.lower() in ("true", "false"):  # either would count as true
                    raise ReshardError(f"{label} has {key} = {value!r}. Write it as {value.lower()}, with no quotes.")
                if value is not None:
                    yield label, key, value

    def _given(self, *keys: str, default: Lazy | None = None, assume: Lazy | None = None) -> Any:
        found = list(self._found(*keys))
        if found:
            label, key, value = found[0]
            # The config travels with the result, which would then not be what it describes.
            _check_same([found[0], *(other for other in found if other[:2] == (CONFIG, key))])
            if type(value) is int:
                self.sizes_read[key] = f"{key} = {value} from {label}"
            return value
        if default is not None:
            return default()
        if assume is not None:
            return self.assumed.setdefault(keys[0].rpartition(".")[2], assume())
        if not self.configs:
            raise ReshardError(
                f"It needs {' or '.join(keys)}, and the source has no {CONFIG}, params.json or args. "
                f"Give the model's {CONFIG} with --config."
            )
        known = [*self._values, *(str(key) for config in self.configs.values() for key in config)]
        raise ReshardError(
            f"It needs {' or '.join(keys)}, which is not set in {' or '.join(self.configs)}. "
            f"Give it in a JSON file with --config.{suggest(keys[0], known)}"
        )

    def _agreed(self, *keys: str, **fallback: Lazy) -> Any:
        _check_same(list(self._found(*keys)))
        return self._given(*keys, **fallback)

    def _within(self, label: str, *keys: str, default: Lazy | None = None) -> Any:
        for found_in, _, value in self._found(*keys):
            if found_in == label:
                return value
        return None if default is None else default()

    def _matches(self, *patterns: str) -> Iterator[str]:
        for pattern in map(Pattern, patterns):
            yield from pattern.matches(self._source.tensors)

    def _tensor(self, *patterns: str) -> Tensor:
        for name in self._matches(*patterns):
            return unpadded(self._source.tensors[name])
        raise ReshardError(
            f"It takes a size from {' or '.join(map(repr, patterns))}, which the source lacks. "
            f"Give the model's {CONFIG} with --config.{suggest(patterns[0], self._source.tensors)}"
        )

    def _numbers(self, text: str) -> list[int]:
        matches = Pattern(text).matches(self._source.tensors).values()
        return sorted({int(number) for captures in matches for number in captures.values() if number.isdecimal()})


def _check_same(found: list[tuple[str, str, Any]]) -> None:
    for label, key, value in found[1:]:
        if value != found[0][2]:
            first_label, first_key, first_value = found[0]
            raise ReshardError(
                f"{first_label} has {first_key} = {brief(first_value)}, but {label} has {key} = {brief(value)}. "
                "Use the config of this very model."
            )
