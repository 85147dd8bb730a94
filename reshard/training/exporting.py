"""What a save writes: the format, and the names, dtypes and assets that the checkpoint gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.paths import flat_name
from reshard.engine.budget import size_in_bytes
from reshard.errors import InvalidError, warn
from reshard.formats.base import Format, WriteOptions
from reshard.formats.registry import TARGETS, target_format
from reshard.ops.convert import check_write_options, with_assets
from reshard.ops.reading import Reading, apply_reading, check_reading
from reshard.storage.blob import Extent, Memory
from reshard.storage.places import PathLike, base_name
from reshard.text import count, some
from reshard.training.state import State

_NAMING = ("include", "exclude", "strip_prefix", "rename", "recipe")
_FOR_FILES = ("from_layout", "missing_chunks", "also")


@dataclass
class Output:
    format: Format
    options: WriteOptions
    reading: Reading
    assets_from: PathLike | None = None
    model: str = ""  # the prefix of the one module that a Hugging Face folder will hold
    assets: dict[str, bytes] = field(default_factory=dict)

    @staticmethod
    def of(
        path: PathLike,
        to: str | None,
        reading: Reading,
        *,
        packed: bool | None = None,
        max_shard_size: int | str | None = None,
        assets_from: PathLike | None = None,
    ) -> Output:
        check_reading(reading)
        for option in reading.keys() & _FOR_FILES:
            raise InvalidError(f"{option} is an option for reading files, and does not apply to saving. Leave it out.")
        name = base_name(path)
        implied = any(name.lower().endswith(format.suffixes) for format in TARGETS.values())
        format = target_format(to or (None if implied else "zarr"), name)
        shard_size = None if max_shard_size is None else size_in_bytes(max_shard_size, "max_shard_size")
        options = WriteOptions(packed, shard_size)
        check_write_options(format, options, placed=False, assets=assets_from is not None)
        return Output(format, options, reading, assets_from)

    @property
    def keeps_names(self) -> bool:
        return not any(map(self.reading.get, _NAMING))

    @property
    def is_native(self) -> bool:
        """Whether each rank writes just the tiles that it holds."""
        return self.format.name == "zarr" and self.keeps_names

    def note_model(self, state: State) -> None:
        """A Hugging Face folder holds one model, under its own names and with its own config."""
        if self.format.name != "hf" or not self.keeps_names or len(state.modules) != 1:
            return
        [module] = state.modules
        self.model = f"{flat_name(module.path)}." if module.path else ""
        model = module.unwrapped
        for key, attribute in ((CONFIG, "config"), ("generation_config.json", "generation_config")):
            settings: Any = getattr(model, attribute, None)
            if hasattr(settings, "to_json_string"):
                self.assets[key] = settings.to_json_string().encode()

    def shaped(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = replace(checkpoint, assets=_in_memory(self.assets))
        if self.assets_from is not None:
            checkpoint = with_assets(checkpoint, self.assets_from)
        if self.model:
            if others := [name for name in checkpoint.names if not name.startswith(self.model)]:
                warn(
                    f"A Hugging Face folder holds only the model. Left out {count(len(others), 'entry', 'entries')}: "
                    f"{some(others)}."
                )
            kept = (name for name in checkpoint.names if name.startswith(self.model))
            checkpoint = checkpoint.renamed({name: name.removeprefix(self.model) for name in kept})
        return apply_reading(checkpoint, {**self.reading, "replicas": "check"})


def _in_memory(files: Mapping[str, bytes]) -> dict[str, Callable[[], Extent]]:
    def opener(key: str) -> Callable[[], Extent]:
        return lambda: Extent.whole(Memory(files[key], key))

    return {key: opener(key) for key in files}
