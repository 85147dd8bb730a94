"""Opening a source, and the options that shape what is read from it. Every operation starts here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import parse_float_dtype
from reshard.errors import InvalidError
from reshard.formats.base import Source
from reshard.formats.detect import find
from reshard.storage.places import PathLike, locate
from reshard.text import suggest
from reshard.transforms.cast import cast_floats
from reshard.transforms.select import FirstReplica, chosen, strip_prefix

Patterns = str | Sequence[str] | None


class Reading(TypedDict, total=False):
    """Applied in this order, each seeing the names that the one before has left."""

    replicas: Literal["check", "first"]
    include: Patterns
    exclude: Patterns
    strip_prefix: str | None
    dtype: object
    keep_dtype: Patterns


def patterns(given: Patterns) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _check(reading: Mapping[str, object]) -> None:
    for option in reading.keys() - Reading.__annotations__.keys():
        raise InvalidError(f"There is no option {option!r}.{suggest(option, Reading.__annotations__)}")
    if reading.get("replicas", "check") not in ("check", "first"):
        raise InvalidError(f"--replicas must be check or first, not {reading['replicas']!r}.")
    if reading.get("keep_dtype") and reading.get("dtype") is None:
        raise InvalidError("--keep-dtype has no effect without --dtype. Add --dtype, or leave it out.")


def open_source(path: PathLike, reading: Reading | None = None) -> Checkpoint:
    """The checkpoint as it is stored."""
    _check(reading or {})
    format, source = find(Source(*locate(path)))
    return format.read(source)


def apply_reading(checkpoint: Checkpoint, reading: Reading, *, other_names: Sequence[str] = ()) -> Checkpoint:
    """Refuses if a chosen entry is known to be damaged. A filter may also be meant for one of ``other_names``."""
    checkpoint = apply_filters(checkpoint, reading, other_names=other_names)
    for error in checkpoint.damage.values():
        raise error
    return apply_changes(checkpoint, reading)


def apply_filters(checkpoint: Checkpoint, reading: Reading, *, other_names: Sequence[str] = ()) -> Checkpoint:
    if reading.get("replicas") == "first":
        checkpoint = checkpoint.map_tensors(lambda _, tensor: FirstReplica(tensor))
    include, exclude = patterns(reading.get("include")), patterns(reading.get("exclude"))
    if not include and not exclude:
        return checkpoint
    kept = chosen([*checkpoint.names, *other_names], include, exclude)
    return checkpoint.renamed({name: name for name in checkpoint.names if name in kept})


def apply_changes(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    if prefix := reading.get("strip_prefix"):
        checkpoint = strip_prefix(checkpoint, prefix)
    if (dtype := reading.get("dtype")) is not None:
        checkpoint = cast_floats(checkpoint, parse_float_dtype(dtype), patterns(reading.get("keep_dtype")))
    return checkpoint


def read_checkpoint(path: PathLike, reading: Reading) -> Checkpoint:
    return apply_reading(open_source(path, reading), reading)
