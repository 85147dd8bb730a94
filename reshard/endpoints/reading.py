"""Opening a source, and the options that shape what is read from it. Every operation starts here."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import parse_float_dtype
from reshard.errors import InvalidError
from reshard.formats.base import Format, Source
from reshard.formats.describe import described
from reshard.formats.detect import find
from reshard.storage.places import PathLike, anchored, locate_together
from reshard.text import brief, suggest
from reshard.transforms.cast import cast_floats
from reshard.transforms.quantization.guards import check_together
from reshard.transforms.rename import Renames, rename
from reshard.transforms.select import chosen, strip_prefix, with_first_replicas

if TYPE_CHECKING:  # layouts, recipes and quantisers load only for the runs that have one
    from reshard.endpoints.recipes import ConfigLike, RecipeLike
    from reshard.models.layout import LayoutLike

Patterns = str | Sequence[str] | None

_CHOICES = {"replicas": ("check", "first"), "missing_chunks": ("error", "fill")}
_PATHS = ("also", "merge_lora", "fill_from")
_TEXTS = ("include", "exclude", "strip_prefix", "rename", "keep_dtype")
_REPEATABLE = ("also", "include", "exclude", "rename", "keep_dtype")


class ReadOptions(TypedDict, total=False):
    """Applied in this order, each seeing the names that the one before has left."""

    from_format: str | None
    also: PathLike | Sequence[PathLike] | None
    from_layout: LayoutLike | None
    missing_chunks: Literal["error", "fill"] | None
    replicas: Literal["check", "first"] | None
    include: Patterns
    exclude: Patterns
    strip_prefix: str | None
    rename: Renames | None
    dequantize: bool
    merge_lora: PathLike | None
    recipe: RecipeLike | None
    config: ConfigLike | None
    fill_from: PathLike | None
    dtype: object
    quantize: str | None
    keep_dtype: Patterns


def patterns(given: Patterns) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def other_folders(reading: ReadOptions) -> Sequence[PathLike]:
    also = reading.get("also") or ()
    return [also] if isinstance(also, str | os.PathLike) else also


def other_sources(reading: ReadOptions) -> list[PathLike]:
    return [*other_folders(reading), *filter(None, (reading.get("merge_lora"), reading.get("fill_from")))]


def source_places(path: PathLike, source: Checkpoint, reading: ReadOptions, *, to_file: bool = False) -> list[PathLike]:
    """The paths that a target must keep apart from. Where the user has named a file, it may lie beside that."""
    may_lie_beside = os.path.isfile(path) and (to_file or source.format == "hf")
    return [path if may_lie_beside else source.location, *other_sources(reading)]


def anchored_reading(reading: ReadOptions) -> ReadOptions:
    """For use after the call has returned: its paths go on meaning what they mean now."""
    result: dict[str, object] = dict(reading)
    if also := other_folders(reading):
        result["also"] = list(map(anchored, also))
    for option in ("from_layout", "merge_lora", "recipe", "config", "fill_from"):
        if isinstance(path := result.get(option), str | os.PathLike) and not (
            option == "recipe" and _is_built_in(path)
        ):
            result[option] = anchored(path)
    return cast(ReadOptions, result)


def _is_built_in(recipe: PathLike) -> bool:
    from reshard.transforms.recipes.recipe import built_in_names

    return os.fspath(recipe).partition(":")[0] in built_in_names()


def check_reading(reading: ReadOptions, own_keywords: Iterable[str] | None = None) -> None:
    """Refuses options that no source could make sense of. The caller's ``own_keywords`` serve for suggestions.

    An iterator among the values is replaced by its list, or the first of those who look at it would use it up.
    """
    options = cast(dict[str, Any], reading)
    for option, value in options.items():
        if option not in ReadOptions.__annotations__:
            known = list(dict.fromkeys([*(own_keywords or ()), *ReadOptions.__annotations__]))
            raise InvalidError(f"There is no option {option!r}.{suggest(option, known, len(known))}")
        if isinstance(value, Iterator):
            options[option] = list(value)
        if value is not None:
            _check_value(option, options[option])
    if reading.get("config") is not None and reading.get("recipe") is None:
        raise InvalidError("--config gives a recipe its sizes. Add --recipe, or use --assets-from to copy a config.")
    if reading.get("from_format") is not None and reading.get("from_layout") is not None:
        raise InvalidError("--from-layout says itself what the source is. Leave out --from.")
    if reading.get("keep_dtype") and reading.get("dtype") is None and reading.get("quantize") is None:
        raise InvalidError("--keep-dtype has no effect without --dtype or --quantize. Add one, or leave it out.")


def _check_value(option: str, value: object) -> None:
    if option == "dtype":
        parse_float_dtype(value)
    elif option in _CHOICES and value not in _CHOICES[option]:
        raise InvalidError(f"--{option.replace('_', '-')} must be {' or '.join(_CHOICES[option])}, not {value!r}.")
    elif option in (*_PATHS, *_TEXTS) and value:
        kinds, noun = ((str, os.PathLike), "a path") if option in _PATHS else ((str,), "a str")
        repeats = option in _REPEATABLE
        items = value if repeats and isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if not all(isinstance(item, kinds) for item in items):
            raise InvalidError(f"{option} must be {noun}{' or a list of them' * repeats}, not {brief(value)}.")


def open_source(path: PathLike, reading: ReadOptions | None = None, preferred: Format | None = None) -> Checkpoint:
    """The checkpoint as it is stored. Without ``--from``, the ``preferred`` format is the first to be asked."""
    reading = reading or {}
    check_reading(reading)
    source = Source(*locate_together(path, other_folders(reading)))
    if (layout := reading.get("from_layout")) is not None:
        from reshard.formats.ranks.from_layout import read_with_layout

        checkpoint = read_with_layout(source, layout)
    else:
        found = find(source, reading.get("from_format"), preferred)
        source = replace(found.source, fill_missing_chunks=reading.get("missing_chunks") == "fill")
        checkpoint = described(found, found.format.read(source))
    key = os.path.relpath(checkpoint.location, str(source.folder))
    return replace(checkpoint, place=source.folder.place("" if key == "." else key))


def apply_reading(checkpoint: Checkpoint, reading: ReadOptions, *, other_names: Sequence[str] = ()) -> Checkpoint:
    """Refuses if a chosen entry is known to be damaged. A filter may also be meant for one of ``other_names``."""
    filtered = apply_filters(checkpoint, reading, other_names=other_names)
    for error in filtered.damage.values():
        raise error
    return apply_precision(apply_changes(filtered, reading, checkpoint), reading)


def apply_filters(checkpoint: Checkpoint, reading: ReadOptions, *, other_names: Sequence[str] = ()) -> Checkpoint:
    if reading.get("replicas") == "first":
        checkpoint = with_first_replicas(checkpoint)
    include, exclude = patterns(reading.get("include")), patterns(reading.get("exclude"))
    if not include and not exclude:
        return checkpoint
    assets = checkpoint.assets
    # An asset stays whatever is included, and goes only if it is excluded by its own name.
    checkpoint = replace(checkpoint, assets={key: asset for key, asset in assets.items() if key not in exclude})
    kept = chosen([*checkpoint.names, *other_names], include, [name for name in exclude if name not in assets])
    return checkpoint.only(kept)


def apply_changes(checkpoint: Checkpoint, reading: ReadOptions, stored: Checkpoint) -> Checkpoint:
    """A recipe may take its sizes from an entry of ``stored`` that the filters have left out."""
    if prefix := reading.get("strip_prefix"):
        checkpoint = strip_prefix(checkpoint, prefix)
    if rules := reading.get("rename"):
        checkpoint = rename(checkpoint, rules)
    if any(map(reading.get, ("include", "exclude", "rename"))):
        check_together(stored, checkpoint, refuse=bool(reading.get("dequantize")))
    if reading.get("dequantize"):
        from reshard.transforms.quantization.dequantize import dequantize

        checkpoint = dequantize(checkpoint)
    if (adapter := reading.get("merge_lora")) is not None:
        from reshard.endpoints.adapters import merge_lora

        checkpoint = merge_lora(checkpoint, open_source(adapter), stored)
    if (recipe := reading.get("recipe")) is not None:
        from reshard.endpoints.recipes import apply_recipe
        from reshard.transforms.quantization.together import through_recipe

        apply = partial(apply_recipe, recipe=recipe, config=reading.get("config"), stored=stored)
        checkpoint = through_recipe(checkpoint, apply)
    if (other := reading.get("fill_from")) is not None:
        from reshard.endpoints.fill_from import filled_from

        checkpoint = filled_from(checkpoint, open_source(other), dequantized=bool(reading.get("dequantize")))
    return checkpoint


def apply_precision(checkpoint: Checkpoint, reading: ReadOptions) -> Checkpoint:
    """Last, as it needs the names that the target will have."""
    if (dtype := reading.get("dtype")) is not None:
        checkpoint = cast_floats(checkpoint, parse_float_dtype(dtype), patterns(reading.get("keep_dtype")))
    if (scheme := reading.get("quantize")) is not None:
        from reshard.models.families.registry import stores_experts_apart
        from reshard.transforms.quantization.quantize import quantize

        checkpoint = quantize(checkpoint, scheme, patterns(reading.get("keep_dtype")), stores_experts_apart)
    return checkpoint


def read_checkpoint(path: PathLike, reading: ReadOptions, preferred: Format | None = None) -> Checkpoint:
    return apply_reading(open_source(path, reading, preferred), reading)
