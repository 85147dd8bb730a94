"""A source that is a path, or else a mapping of lazy tensors, torch tensors and values."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.endpoints.reading import ReadOptions, check_reading, open_source, other_sources, patterns, source_places
from reshard.errors import InvalidError
from reshard.formats import bundles
from reshard.formats.base import Format
from reshard.storage.places import PathLike

SourceLike = PathLike | Mapping[Any, Any]

FILE_OPTIONS = ("from_format", "from_layout", "missing_chunks", "also")
_BY_NAME = ("include", "exclude", "strip_prefix", "rename", "merge_lora", "recipe", "fill_from")


def _implied_by(target: Format, reading: ReadOptions) -> Format | None:
    """The format to try first for this target.

    A folder of several models goes to Hugging Face whole. But an option that names entries means the names that
    ``inspect`` shows, so then the source is opened as ``inspect`` opens it.
    """
    if target.name != bundles.HF.name:
        return target if target.on_request else None
    names_kept = any(not pattern.startswith("*") for pattern in patterns(reading.get("keep_dtype")))
    return None if names_kept or any(map(reading.get, _BY_NAME)) else bundles.IF_WHOLE


def open_any(
    source: SourceLike, reading: ReadOptions, target: Format | None = None
) -> tuple[Checkpoint, list[PathLike]]:
    """The checkpoint as it is given, and the places that a target must keep apart from."""
    check_reading(reading)
    if isinstance(source, str | os.PathLike):
        checkpoint = open_source(source, reading, target and _implied_by(target, reading))
        return checkpoint, source_places(source, checkpoint, reading, to_file=bool(target and target.one_file))
    if not isinstance(source, Mapping):
        raise InvalidError(f"A {type(source).__name__} is no source. Give a path, or a mapping such as a state dict.")
    from reshard.interop.mappings import checkpoint_of

    for option in filter(reading.get, FILE_OPTIONS):
        raise InvalidError(f"{option} is an option for reading files, and the source is a mapping. Give it to open.")
    checkpoint, places = checkpoint_of(source)
    return checkpoint, [*places, *other_sources(reading)]
