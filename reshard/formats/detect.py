"""Finding the checkpoint that a path means, also when it is a folder or two further out, or a run folder."""

import re
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, NoReturn

from reshard.errors import DamagedError, InvalidError, ReshardError, warn
from reshard.formats import bundles
from reshard.formats.assets import WEIGHT_SUFFIXES, find_assets, holds_assets
from reshard.formats.base import Format, Source
from reshard.formats.downloads import refuse_placeholder
from reshard.formats.registry import FORMATS, formats
from reshard.formats.run_folders import folder_of_step, pointed_at, step_of, warn_of_mixed_series
from reshard.storage.folder import Folder
from reshard.storage.union import UnionFolder
from reshard.text import some

_MAX_DEPTH = 3
_OTHER_NAMES = {"torch-ranks": "verl"}  # --from also takes what ``inspect`` calls these checkpoints
_FILE_SUFFIXES = (*WEIGHT_SUFFIXES, *(suffix for format in FORMATS if format.one_file for suffix in format.suffixes))
_TOOL_FOLDERS = ("sharded", "huggingface", ".cache")  # that torch, verl and the hub's client put beside the weights
_POSSIBLE_STEP = re.compile(r"(?:step|iter|iteration|checkpoint|ckpt|epoch|(?<![a-z\d]))(\d+)(?![a-z\d])")  # not bf16
_LAST = re.compile(r"final|(?<![a-z])last")


class Found(NamedTuple):
    format: Format
    source: Source


def format_of(source: Source, preferred: Format | None = None) -> Format | None:
    """The format of exactly this file or folder."""
    asked = chain(filter(None, [preferred]), (format for format in formats() if not format.on_request))
    return next((format for format in asked if format.detect(source)), None)


def checkpoints_in(folder: Folder) -> dict[str, Found]:
    """The checkpoint that it is, under "", or else those that it holds, such as a model's and an optimizer's."""
    if format := format_of(Source(folder)):
        return {"": Found(format, Source(folder))}
    inner = {name: Source(folder, name) for name in folder.files}
    inner |= {name: Source(folder.folder(name)) for name in folder.folders}
    return {name: Found(format, source) for name, source in inner.items() if (format := format_of(source))}


def later_strays(run: Folder, step: int) -> list[str]:
    """Checkpoints that may be later than ``step``, but are not named as steps, such as ``step_200_final``."""

    def may_be_later(name: str) -> bool:
        if name.startswith(".") or "tmp" in name:  # a save under way
            return False
        numbers = _POSSIBLE_STEP.findall(name.lower())
        return max(map(int, numbers)) > step if numbers else bool(_LAST.search(name.lower()))

    files = [name for name in run.files if may_be_later(name) and format_of(Source(run, name))]
    folders = (name for name in run.folders if step_of(name) is None and may_be_later(name))
    return files + [name for name in folders if checkpoints_in(run.folder(name))]


def foreign_entries(folder: Folder, format: Format) -> list[str]:
    """A trainer's output folder, for one, has a model at its top, and the run's logs and other checkpoints inside."""
    if format.own_files:
        known = find_assets(folder).keys() | {name for name in folder.files if name[0] == "." or name.endswith(".json")}
        files = [name for name in folder.files if name not in known and not re.fullmatch(format.own_files, name)]
        own = [*_TOOL_FOLDERS, *(bundles.listed_folders(folder) if bundles.is_bundle(Source(folder)) else ())]
        own += [name for name in folder.folders if holds_assets(name) or re.fullmatch(format.own_files, f"{name}/")]
        return files + [name for name in folder.folders if name not in own]

    def is_foreign(name: str) -> bool:
        inner = format_of(Source(folder.folder(name)))
        if inner is None or inner.name == "foreign-zarr":  # an array, or some other part
            return name == ".git"
        return format.name == "zarr" or inner.name in ("hf", "zarr") or step_of(name) is not None

    return list(filter(is_foreign, folder.folders))


def find(source: Source, wanted: str | None = None, preferred: Format | None = None) -> Found:
    """Refuses a path that means no checkpoint, or more than one, or none of the format ``wanted``."""
    if isinstance(source.folder, UnionFolder):
        _check_one_step(source.folder)
    if source.file and not format_of(source):
        refuse_placeholder(source.folder.file(source.file))
    found = _search(source, _MAX_DEPTH, wanted, preferred)
    if not found and wanted is not None:
        other = find(source).format.name
        raise ReshardError(f"{source} is no {wanted} checkpoint. Leave out --from to read it as {other}.")
    return found or _refuse(source)


def _named_format(source: Source, wanted: object) -> Format | None:
    """The format of this name, if it recognises the source."""
    name = str(wanted).strip().lower()
    for format in formats():
        if format.name == _OTHER_NAMES.get(name, name):
            return format if format.detect(source) else None
    raise InvalidError(f"Cannot read the format {wanted!r}. Use --from with one of: {_format_names()}.")


def _format_names() -> str:
    return ", ".join(dict.fromkeys(format.name for format in formats()))


def _check_one_step(union: UnionFolder) -> None:
    """The shard files of two steps would fit together, and nothing in them tells them apart."""
    if len(set(map(_step_in_path, union.parts)) - {None}) > 1:
        raise ReshardError(
            f"{some(union.parts)} are named after different steps. Give the folders of one step; if these are, rename "
            "them."
        )


def _step_in_path(folder: Folder) -> int | None:
    """That of the folder, or of the one around it, as in ``step_100/model``. A bare number may be a node's."""
    steps = (step_of(name) for name in (folder.name, folder.parent.name) if not name.isdecimal())
    return next((step for step in steps if step is not None), None)


def _refuse(source: Source) -> NoReturn:
    holds = ""
    if not source.file:
        content = [*source.folder.files, *source.folder.folders]
        holds = f" It holds {some(content)}." if content else " It is empty."
    known = _format_names()
    raise ReshardError(f"{source} is not a checkpoint.{holds} Give a file or folder in one of the formats {known}.")


def _search(source: Source, depth: int, wanted: str | None, preferred: Format | None) -> Found | None:
    folder = source.folder
    if folder.unfinished:
        raise DamagedError(
            f"{folder} is unfinished: it is being uploaded, or its upload was interrupted. "
            "Wait for it, finish it with --resume, or use an earlier checkpoint."
        )
    if format := format_of(source, preferred) if wanted is None else _named_format(source, wanted):
        return Found(format, source)
    if source.file or not depth:
        return None
    if latest := pointed_at(folder) or _highest_step(folder):
        # Never fall back to an older step: the user would get weights that they did not ask for.
        step = Source(folder.folder(latest))
        found = find(step, wanted, preferred) if depth == _MAX_DEPTH else _search(step, depth - 1, wanted, preferred)
        if found:
            warn(f"{folder} is a run folder. Reading its latest checkpoint, {latest}.")
        return found and _within(folder, found)

    inner = [Source(folder, name) for name in folder.files if name.endswith(_FILE_SUFFIXES)]
    inner += [Source(folder.folder(name)) for name in folder.folders if not name.startswith(".")]
    candidates = [found for candidate in inner if (found := _search(candidate, depth - 1, wanted, preferred))]
    if len(candidates) > 1:
        if bundles.is_bundle(source) and wanted in (None, bundles.HF.name):
            return Found(bundles.FORMAT, source)
        raise ReshardError(f"{folder} holds several checkpoints: {some(c.source for c in candidates)}. Name one.")
    return _within(folder, candidates[0]) if candidates else None


def _within(folder: Folder, found: Found) -> Found:
    return Found(found.format, replace(found.source, around=(folder, *found.source.around)))


def _highest_step(run: Folder) -> str | None:
    steps = {name: step for name in run.folders if (step := step_of(name)) is not None}
    if not steps:
        return None
    latest = folder_of_step(run, highest := max(steps.values()))
    if strays := later_strays(run, highest):
        raise ReshardError(f"The highest step in {run} is {latest}, but {some(strays)} may be later. Name one.")
    warn_of_mixed_series(run, steps)
    return latest
