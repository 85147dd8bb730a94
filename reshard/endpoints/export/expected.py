"""What an export must hold: the tensors of a model that transformers builds or, failing that, those of the base."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.interop.pretrained import VERSION, CannotBuild, Pretrained, architectures
from reshard.models.families.config import ConfigValues
from reshard.models.ties import with_tied_head
from reshard.sharding.box import Shape


class Expected(Protocol):
    """``Pretrained`` says what each of these means."""

    name: str
    shapes: dict[str, Shape]

    @property
    def base_prefix(self) -> str: ...
    @property
    def ties(self) -> list[list[str]]: ...
    @property
    def names_on_disk(self) -> set[str]: ...
    def is_weight(self, name: str) -> bool: ...
    def computes(self, name: str) -> bool: ...
    def overlooks(self, name: str) -> bool: ...
    def does_without(self, name: str) -> bool: ...
    def setting(self, key: str) -> dict[tuple[str, ...], Any]: ...
    def generation_config(self) -> str | None: ...
    def in_memory(self, checkpoint: Checkpoint, *, any_prefix: bool = False) -> Checkpoint: ...
    def as_saved(self, checkpoint: Checkpoint, like: Checkpoint | None = None) -> Checkpoint: ...


class ModelOfFiles:
    """A model of which only a checkpoint is known. Its tensors have one form, and its config cannot be changed."""

    base_prefix = ""

    def __init__(self, weights: Checkpoint, name: str) -> None:
        weights = with_tied_head(weights)
        self.name, self.shapes = name, {name: tensor.shape for name, tensor in weights.tensors.items()}
        self.names_on_disk = set(self.shapes)
        groups: dict[str, list[str]] = {}
        for alias, first in weights.aliases.items():
            groups.setdefault(first, [first]).append(alias)
        self.ties = list(groups.values())

    def overlooks(self, name: str) -> bool:
        return False

    computes = does_without = is_weight = overlooks

    def setting(self, key: str) -> dict[tuple[str, ...], Any]:
        return {}

    def generation_config(self) -> None:
        return None

    def in_memory(self, checkpoint: Checkpoint, *, any_prefix: bool = False) -> Checkpoint:
        return checkpoint

    def as_saved(self, checkpoint: Checkpoint, like: Checkpoint | None = None) -> Checkpoint:
        return checkpoint


@dataclass
class Classes:
    """The models that a config can describe, built one by one. Those that it names come first."""

    config: ConfigValues
    built: list[Pretrained] = field(default_factory=list)
    failure: str = ""  # why the first that could not be built was not

    def __iter__(self) -> Iterator[tuple[Pretrained, ConfigValues]]:
        config = self.config
        choices = [(name, config) for name in dict.fromkeys((*named_classes(config), *architectures(config)))]
        if choices and isinstance(text := config.get("text_config"), Mapping):  # a run may train that part alone
            shared = {key: config[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if key in config}
            choices += [(name, {**shared, **text}) for name in architectures(text)]
        if not architectures(config):
            self.failure = f"{VERSION} knows no model_type {config.get('model_type')!r}."
        for name, own in choices:
            if all(name != model.name for model in self.built) and (self.built or own is config):
                try:
                    self.built.append(Pretrained.build(own, name))
                except CannotBuild as failure:
                    self.failure = self.failure or str(failure)
                else:
                    yield self.built[-1], own


def named_classes(config: ConfigValues) -> list[str]:
    names = config.get("architectures")
    return [name.removeprefix("FSDP") for name in names if isinstance(name, str)] if isinstance(names, list) else []


def names_own_class(config: ConfigValues) -> bool:
    """Whether the class comes with the model's own code, and not with transformers."""
    names = named_classes(config)
    return "auto_map" in config and bool(names) and set(names).isdisjoint(architectures(config))


def with_setting(config: ConfigValues, path: tuple[str, ...], value: object) -> ConfigValues:
    """An old config may have at its top what transformers now keeps in a part of it."""
    key, *rest = path
    if not rest:
        return {**config, key: value}
    if not isinstance(config.get(key), Mapping):
        return with_setting(config, tuple(rest), value)
    return {**config, key: with_setting(config[key], tuple(rest), value)}
