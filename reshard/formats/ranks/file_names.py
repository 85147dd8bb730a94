"""Finding each rank's files by a template such as ``model-rank-{rank}-part-{part}.safetensors``."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from reshard.errors import InvalidError
from reshard.formats.assets import WEIGHT_SUFFIXES
from reshard.sharding.mesh import Mesh
from reshard.storage.folder import Folder
from reshard.text import some, suggest

_FIELD = re.compile(r"\{\s*(\w+)\s*(?::(\d{1,2})d?)?\s*\}")
_VLLM = "model-rank-{rank}-part-{part}.safetensors"


class RankFiles(NamedTuple):
    keys: dict[int, list[str]]  # by rank; one that is lost has none
    missing: list[str]  # names
    prefixes: dict[str, str]  # by key: what goes before the names in that file


class FileTemplate:
    """Its fields are ``rank``, ``part`` (for a rank with several files), the mesh's dimensions, and labels.

    A label is a field of ``prefix``, which goes before each name in the file. ``layer`` is one by default.
    """

    def __init__(self, text: str, mesh: Mesh, prefix: str | None = None) -> None:
        self._text, self._mesh = text, mesh
        self._fields = {match[1] for match in _FIELD.finditer(text)}
        known = ["rank", "part", *mesh.names]
        self._prefix = prefix or ("{layer}." if "layer" in self._fields - set(known) else "")
        in_prefix = {match[1] for match in _FIELD.finditer(self._prefix)}
        for field in sorted(in_prefix - self._fields):
            raise InvalidError(f"prefix has the field {{{field}}}, and files has not.{suggest(field, self._fields)}")
        self._labels = sorted(in_prefix - set(known))
        for field in sorted(self._fields - {*known, *self._labels}):
            raise InvalidError(
                f"files has the field {{{field}}}, which is unknown.{suggest(field, [*known, 'layer'])} "
                f'To put it into the names of tensors, add a line like prefix = "{{{field}}}.".'
            )
        unnamed = [name for name, size in mesh.sizes.items() if size > 1 and name not in self._fields]
        if unnamed and "rank" not in self._fields:
            raise InvalidError(
                f"files = {text!r} does not say whose a file is. Put {{rank}} or {{{unnamed[0]}}} in it."
            )

    def find(self, folder: Folder) -> RankFiles:
        sets: dict[tuple[int, ...], dict[int, dict[int, str]]] = {}  # by labels, rank and part
        widths: dict[str, int] = {}
        prefixes = {}
        for key, digits in _search(folder, self._text.split("/"), {}):
            numbers = {field: int(text) for field, text in digits.items()}
            widths |= {field: len(text) for field, text in digits.items() if text.startswith("0")}
            rank, parts = self._rank(key, numbers), sets.setdefault(tuple(numbers[each] for each in self._labels), {})
            if (other := parts.setdefault(rank, {}).setdefault(numbers.get("part", 0), key)) != key:
                raise InvalidError(f"{other} and {key} both are the file of rank {rank}. Make files more exact.")
            prefixes[key] = _filled(self._prefix, numbers, {})
        if not sets:
            held = some([*folder.files, *folder.folders]) or "nothing"
            raise InvalidError(f"files = {self._text!r} matches nothing in {folder}, which holds {held}. Correct it.")

        keys: dict[int, list[str]] = {rank: [] for rank in sorted(map(self._mesh.rank, self._mesh.coordinates()))}
        # A stage or an expert-parallel rank has only some of the layers.
        is_dealt = bool(self._labels) and not {"pp", "ep"}.isdisjoint(self._mesh.names)
        missing = []
        for labels, parts in sorted(sets.items()):
            first_part = min(1, *(min(found) for found in parts.values()))
            for rank in parts if is_dealt else keys:
                found = parts.get(rank, {})
                gap = next(part for part in range(first_part, first_part + len(found) + 1) if part not in found)
                if not found or gap < max(found):
                    missing.append(self._name(rank, dict(zip(self._labels, labels, strict=True), part=gap), widths))
                keys[rank] += [key for _, key in sorted(found.items())]
        return RankFiles(keys, missing, prefixes)

    def _rank(self, key: str, numbers: Mapping[str, int]) -> int:
        mesh = self._mesh
        at = mesh.coordinate(numbers["rank"]) if "rank" in numbers else (0,) * mesh.ndim
        named = tuple(numbers.get(name, index) for name, index in zip(mesh.names, at or (), strict=False))
        if at is None or any(index >= size for index, size in zip(named, mesh.shape, strict=True)):
            raise InvalidError(f"{key} is the file of a rank outside the mesh {mesh}. Give the mesh that saved it.")
        if "rank" in numbers and named != at:
            raise InvalidError(f"{key} contradicts the mesh, where rank {numbers['rank']} is at {at}. Set rank_order.")
        return mesh.rank(named)

    def _name(self, rank: int, others: Mapping[str, int], widths: Mapping[str, int]) -> str:
        numbers = dict(zip(self._mesh.names, self._mesh.coordinate(rank) or (), strict=True), rank=rank, **others)
        return _filled(self._text, numbers, widths)


def _filled(text: str, numbers: Mapping[str, int], widths: Mapping[str, int]) -> str:
    return _FIELD.sub(lambda field: str(numbers[field[1]]).zfill(widths.get(field[1], int(field[2] or 0))), text)


def _search(folder: Folder, segments: list[str], known: dict[str, str]) -> list[tuple[str, dict[str, str]]]:
    """The keys that match, each with the digits of its fields."""
    fields = [match[1] for match in _FIELD.finditer(segments[0])]
    literals = _FIELD.split(segments[0])[::3]
    pattern = "([0-9]{1,9})".join(".*?".join(map(re.escape, re.split(r"\*+", literal))) for literal in literals)
    # A star must not take the first digits of the number after it.
    pattern = pattern.replace(".*?([0-9]", ".*?(?<![0-9])([0-9]").replace("{1,9}).*?", "{1,9})(?![0-9]).*?")
    found = []
    for name in folder.folders if segments[1:] else folder.files:
        match, digits = None if name.startswith(".") else re.fullmatch(pattern, name), dict(known)
        if match and all(int(digits.setdefault(f, n)) == int(n) for f, n in zip(fields, match.groups(), strict=True)):
            inner = _search(folder.folder(name), segments[1:], digits) if segments[1:] else None
            found += [(name, digits)] if inner is None else [(f"{name}/{key}", more) for key, more in inner]
    return found


def usual_template(folder: Folder) -> str:
    """For a layout that gives none: vLLM's, or the one name in which the weight files differ by a single number."""
    names = [name for name in folder.files if name.endswith(WEIGHT_SUFFIXES) and not name.startswith(".")]
    if names and len(_search(folder, [_VLLM], {})) == len(names):
        return _VLLM
    pieces = [re.split(r"([0-9]+)", name) for name in names]
    if len({tuple(piece[::2]) for piece in pieces}) == 1:
        numbers = range(1, len(pieces[0]), 2)
        varying = [i for i in numbers if len({piece[i] for piece in pieces}) > 1] or list(numbers)
        if len(varying) == 1:
            return "".join("{rank}" if i == varying[0] else text for i, text in enumerate(pieces[0]))
        if len(names) == 1 and not varying:
            return names[0]
    raise InvalidError(
        f"Cannot tell each rank's file in {folder}, which holds {some([*folder.files, *folder.folders]) or 'nothing'}. "
        'Add a line like files = "consolidated.{rank}.pth" at the top.'
    )
