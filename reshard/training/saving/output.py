"""What a save writes: the format, and the names, dtypes and assets that the checkpoint gets."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import parse_float_dtype
from reshard.checkpoint.paths import flat_name
from reshard.endpoints.assets_from import with_assets
from reshard.endpoints.base_model import Base
from reshard.endpoints.loadable import warn_unless_whole
from reshard.endpoints.reading import (
    ReadOptions,
    anchored_reading,
    apply_changes,
    apply_filters,
    apply_precision,
    check_reading,
    patterns,
)
from reshard.endpoints.sources import FILE_OPTIONS
from reshard.endpoints.writing import check_write_options
from reshard.engine.budget import size_in_bytes
from reshard.errors import InvalidError, warn
from reshard.formats.base import Format, WriteOptions
from reshard.formats.registry import target_format
from reshard.storage.places import PathLike, anchored, base_name
from reshard.text import count, some
from reshard.training.live.state import State
from reshard.training.saving.hf_model import HfModel
from reshard.transforms.moves import renamed
from reshard.transforms.quantization.claims import with_true_claims

_RENAMING = ("strip_prefix", "rename", "recipe")
_TILE_BY_TILE = ("replicas", "dtype", "keep_dtype", "config")  # the reading options that add, drop and move nothing


def check_live_reading(reading: ReadOptions) -> None:
    check_reading(reading)
    for option in filter(reading.get, FILE_OPTIONS):
        raise InvalidError(f"{option} is an option for reading files, and does not apply to live state. Leave it out.")


@dataclass
class Output:
    format: Format
    options: WriteOptions
    reading: ReadOptions
    assets_from: PathLike | None = None
    models: dict[str, HfModel] = field(default_factory=dict)  # by their prefixes

    @staticmethod
    def of(
        path: PathLike,
        to: str | None,
        reading: ReadOptions,
        *,
        packed: bool | None = None,
        max_shard_size: int | str | None = None,
        assets_from: PathLike | None = None,
    ) -> Output:
        check_live_reading(reading)
        format = target_format(to or None, base_name(path), default="zarr")
        shard_size = None if max_shard_size is None else size_in_bytes(max_shard_size, "max_shard_size")
        options = WriteOptions(packed, shard_size)
        check_write_options(format, options, placed=False, assets=assets_from is not None)
        return Output(format, options, anchored_reading(reading), assets_from and anchored(assets_from))

    @property
    def settings(self) -> dict[str, object]:
        """The options, in one form however they were spelt."""
        reading: dict[str, Any] = {"replicas": "check", **self.reading, "assets_from": self.assets_from}
        reading |= {key: sorted(patterns(reading.get(key))) or None for key in ("include", "exclude", "keep_dtype")}
        if reading.get("dtype") is not None:
            reading["dtype"] = parse_float_dtype(reading["dtype"]).name
        given = {key: str(v) if isinstance(v, os.PathLike) else v for key, v in reading.items() if v is not None}
        return {"to": self.format.name, **vars(self.options), **given}

    @property
    def is_native(self) -> bool:
        """Whether each rank writes just the tiles that it holds."""
        return self.format.name == "zarr" and all(key in _TILE_BY_TILE for key, given in self.reading.items() if given)

    def note_models(self, state: State) -> None:
        if self.format.name == "hf":
            self.models = {module.prefix: HfModel(module) for module in state.modules}

    def shaped(self, whole: Checkpoint) -> Checkpoint:
        """A Hugging Face folder holds one model, under its own names and with its own config."""
        reading: ReadOptions = {**self.reading, "replicas": "check"}
        checkpoint, is_hf = apply_filters(whole, reading), self.format.name == "hf"
        prefix = self._model_prefix(checkpoint) if is_hf else ""
        model = self.models.get(prefix)
        for key, data in model.files.items() if model else ():
            checkpoint = checkpoint.with_asset(key, data)
        base = None if self.assets_from is None else Base(self.assets_from, "assets_from")
        if base:
            checkpoint = with_assets(checkpoint, base)
            checkpoint = model.with_own_config(checkpoint) if model and model.twin else checkpoint
        if prefix and not any(map(reading.get, _RENAMING)):
            checkpoint = _only_below(checkpoint, prefix)
        checkpoint = with_true_claims(apply_changes(checkpoint, reading, replace(whole, assets=checkpoint.assets)))
        unchanged = (name for name in checkpoint.tensors if not checkpoint.entries[name].origin)
        if is_hf and (keyed := [name for name in unchanged if len(checkpoint.path(name)) > 1]):
            warn(
                f"The state's keys stay in the names, where transformers will not expect them: {some(keyed, 3)}. "
                "Choose one model with include=, or take the key off with strip_prefix=."
            )
        elif model and model.twin and reading.get("recipe") is None:
            checkpoint = model.as_saved(checkpoint)
        elif is_hf:
            warn_unless_whole(checkpoint, base.known_weights if base else None)
        return apply_precision(checkpoint, reading)

    def _model_prefix(self, checkpoint: Checkpoint) -> str:
        """That of the one module with tensors in it or, without any, of the one dict that holds them all."""
        prefixes = {prefix for prefix in self.models if any(name.startswith(prefix) for name in checkpoint.tensors)}
        if not prefixes:
            holders = {checkpoint.path(name)[:-1] for name in checkpoint.tensors}
            prefixes = {f"{flat_name(path)}." if path else "" for path in holders}
        return prefixes.pop() if len(prefixes) == 1 else ""


def _only_below(checkpoint: Checkpoint, prefix: str) -> Checkpoint:
    if others := [name for name in checkpoint.names if not name.startswith(prefix)]:
        warn(
            f"A Hugging Face folder holds only the model. Left out {count(len(others), 'entry', 'entries')}: "
            f"{some(others)}. To resume from them, save the state in another format too."
        )
    model = checkpoint.without(set(others))
    return renamed(model, {name: name.removeprefix(prefix) for name in model.entries})
