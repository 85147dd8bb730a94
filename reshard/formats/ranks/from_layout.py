"""Rank files that record no placement, read through a layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from reshard.checkpoint.checkpoint import Checkpoint, as_entries
from reshard.checkpoint.roles import Roles
from reshard.checkpoint.tensor import Tensor
from reshard.documents import blaming
from reshard.errors import RESTORE, DamagedError, InvalidError, ReshardError
from reshard.formats import safetensors
from reshard.formats.assets import find_assets
from reshard.formats.base import Source
from reshard.formats.deepspeed import format as deepspeed
from reshard.formats.deepspeed.files import RANK_FILE
from reshard.formats.describe import described
from reshard.formats.detect import Found, find
from reshard.formats.pytorch import save_file
from reshard.formats.pytorch.per_rank import united_value
from reshard.formats.ranks.file_names import FileTemplate, usual_template
from reshard.formats.ranks.format import FORMAT
from reshard.formats.ranks.index import ID
from reshard.formats.ranks.joining import HoleError, join
from reshard.formats.ranks.numbering import holder_of_rank, numbered_as_a_whole
from reshard.models.layout import LayoutLike, rulebook_of
from reshard.sharding.rulebook import Rulebook
from reshard.storage.blob import Blob
from reshard.text import count, some
from reshard.transforms.moves import renamed

T = TypeVar("T")
_FORMAT = "ranks"


def read_with_layout(source: Source, layout: LayoutLike) -> Checkpoint:
    book, folder = rulebook_of(layout), source.folder
    mesh = book.mesh
    if source.file and mesh.size > 1:
        raise ReshardError(f"--from-layout reads the files of all ranks, and {source} is one. Give {folder}.")
    with blaming(book.source):
        if book.defaults:
            raise InvalidError("A source's cuts cannot be guessed from names. Replace defaults = true with rules.")
    if not (source.file or book.files) and (zero := _zero_checkpoint(source)):
        return described(zero, deepspeed.read(zero.source, book))
    with blaming(book.source):
        files = FileTemplate(source.file or book.files or usual_template(folder), mesh, book.prefix).find(folder)
    ranks = {
        rank: _as_one([_read_file(folder.file(key), files.prefixes[key]) for key in keys])
        for rank, keys in files.keys.items()
        if keys
    }
    if files.missing:
        lost = folder.file(files.missing[0]).name
        others = f" (and {some(files.missing[1:], 3)})" if files.missing[1:] else ""
        raise DamagedError(f"{lost} is missing{others}.{_first_hole(book, ranks)} {RESTORE}", lost)
    for deal in book.deals:
        with blaming(deal.label):
            ranks = numbered_as_a_whole(deal, mesh, ranks)
    checkpoint = replace(_joined(book, ranks), location=str(source), assets=find_assets(folder))
    reads = "|".join(re.escape("".join(key.partition("/")[:2])) for key in files.prefixes)
    return described(Found(replace(FORMAT, reads=reads), source), checkpoint)


def _zero_checkpoint(source: Source) -> Found | None:
    """Its files say all but how tensor parallelism has cut the parameters."""
    if "latest" not in source.folder.files and not any(map(RANK_FILE.fullmatch, source.folder.files)):
        return None
    return find(source, deepspeed.FORMAT.name)


def _read_file(blob: Blob, prefix: str) -> Checkpoint:
    content = _content(blob)
    return renamed(content, {name: prefix + name for name in content.entries}) if prefix else content


def _content(blob: Blob) -> Checkpoint:
    if not blob.name.endswith(".safetensors"):
        return save_file.read_file(blob)
    file = safetensors.read_file(blob)
    if ID in file.metadata or file.shard_offsets is not None:
        raise ReshardError(f"{blob.name} records where its shards lie. Read its folder without --from-layout.")
    return file.checkpoint(_FORMAT, blob.name)


def _as_one(parts: Sequence[Checkpoint]) -> Checkpoint:
    """The files of one rank."""
    holders: dict[str, Checkpoint] = {}
    for part in parts:
        for name in part.entries:
            if (other := holders.setdefault(name, part)) is not part:
                raise ReshardError(
                    f"{other.location} and {part.location} both hold {name!r}, for one rank. Remove one or, if each "
                    "is a layer's, write {layer} for its number in files."
                )
    others = some((part.location.rpartition("/")[2] for part in parts[1:]), 3)
    entries = {name: part.entries[name] for name, part in holders.items()}
    return replace(parts[0], location=parts[0].location + (f" or {others}" if others else ""), entries=entries)


def _first_hole(book: Rulebook, ranks: Mapping[int, Checkpoint]) -> str:
    """A sentence on what a missing file held, as far as the other files tell."""
    try:
        holes = [error for error in _joined(book, ranks).damage.values() if isinstance(error, HoleError)]
    except ReshardError:
        return ""
    return f" No file holds {holes[0].part}." if holes else ""


def _by_name(
    ranks: Mapping[int, Checkpoint], entries: Callable[[Checkpoint], Mapping[str, T]]
) -> dict[str, dict[int, T]]:
    gathered: dict[str, dict[int, T]] = {}
    for rank, content in ranks.items():
        for name, entry in entries(content).items():
            gathered.setdefault(name, {})[rank] = entry
    return gathered


def _joined(book: Rulebook, ranks: Mapping[int, Checkpoint]) -> Checkpoint:
    held = _by_name(ranks, lambda rank: rank.tensors)
    values = _by_name(ranks, lambda rank: rank.objects)
    damage = {name: error for rank in ranks.values() for name, error in rank.damage.items()}
    for name in sorted(held.keys() & values.keys()):
        damage[name] = DamagedError(f"{name!r} is a tensor on some ranks only. Leave it out with --exclude.")
    shapes = {name: next(iter(local.values())).shape for name, local in held.items()}
    rules = book.match(shapes, Roles(shapes, values).leaders(shapes))
    if unmatched := [name for name in held if name not in rules]:
        raise InvalidError(
            f"{book.source} has no rule for {count(len(unmatched), 'tensor')}: {some(unmatched)}. The files do not "
            "say how they were cut, so add rules. For those that each rank has whole, write placements = {}."
        )

    files = {rank: content.location for rank, content in ranks.items()}
    tensors: dict[str, Tensor] = {}
    tied: dict[object, Tensor] = {}
    part_for, holder = cache(book.part_for), cache(holder_of_rank)
    for name, local in held.items():
        if name in damage:
            continue
        rule = rules[name]
        dealt = {deal.over: holder(deal, book.mesh, min(local)) for deal in book.deals if deal.split(name)}
        try:
            with blaming(f"{rule.label}, tensor {name!r}"):
                tensor = join(name, rule, part_for(rule, tuple(dealt.items())), local, files)
            tensors[name] = tied.setdefault((tensor.spec, tensor.unpadded_shape, *local.items()), tensor)
        except DamagedError as error:
            damage[name] = error
    objects = {name: partial(united_value, list(read.values())) for name, read in values.items()}
    paths = {name: entry.path for rank in ranks.values() for name, entry in rank.entries.items() if entry.path}
    return Checkpoint(_FORMAT, "", as_entries({**tensors, **objects, **damage}, paths))
