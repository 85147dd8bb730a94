"""Finding the checkpoint that a path means, also when it is a folder or two further out."""

import re

from reshard.errors import DamagedError, ReshardError, warn
from reshard.formats.base import Format, Source
from reshard.formats.placeholders import refuse_placeholder
from reshard.formats.registry import FORMATS
from reshard.storage.folder import Folder
from reshard.text import some

_MAX_DEPTH = 3
_POINTERS = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")
_STEP = re.compile(r"(?:(?:global[_-]?)?step|iter(?:ation)?|checkpoint|ckpt|epoch)?[_=-]?(\d+)(?:\.zarr)?")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def format_of(source: Source) -> Format | None:
    """The format of exactly this file or folder."""
    return next((format for format in FORMATS if format.detect(source)), None)


def step_of(name: str) -> int | None:
    """The training step in a name such as ``step_1000``, ``iter_0001000`` or ``checkpoint-1000``."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def find(source: Source) -> tuple[Format, Source]:
    if source.file and not format_of(source):
        refuse_placeholder(source.folder.file(source.file))
    found = _search(source, _MAX_DEPTH)
    if found is None:
        content = [] if source.file else [*source.folder.files, *source.folder.folders]
        holds = f" It holds {some(content)}." if content else "" if source.file else " It is empty."
        known = ", ".join(dict.fromkeys(format.name for format in FORMATS))
        raise ReshardError(f"{source} is not a checkpoint.{holds} Give a file or folder in one of the formats {known}.")
    return found


def _search(source: Source, depth: int) -> tuple[Format, Source] | None:
    if source.folder.unfinished:
        raise DamagedError(
            f"{source.folder} is unfinished: it is being uploaded, or its upload was interrupted. "
            "Wait for it, finish it with --resume, or use an earlier checkpoint."
        )
    if format := format_of(source):
        return format, source
    if source.file or not depth:
        return None
    folder = source.folder
    if latest := _latest(folder):
        # Never fall back to an older step: the user would get weights that they did not ask for.
        warn(f"{folder} is a run folder. Reading its latest checkpoint, {latest}.")
        return (
            find(Source(folder.folder(latest)))
            if depth == _MAX_DEPTH
            else _search(Source(folder.folder(latest)), depth - 1)
        )

    inner = [Source(folder, name) for name in folder.files if name.endswith(_WEIGHT_SUFFIXES)]
    inner += [Source(folder.folder(name)) for name in folder.folders if not name.startswith(".")]
    found = [result for candidate in inner if (result := _search(candidate, depth - 1))]
    if len(found) > 1:
        raise ReshardError(f"{folder} holds several checkpoints: {some(source for _, source in found)}. Name one.")
    return found[0] if found else None


def _latest(folder: Folder) -> str | None:
    """The subfolder that a run's pointer names, or else the one with the highest step."""
    steps: dict[int, list[str]] = {}
    for inner in folder.folders:
        if (step := step_of(inner)) is not None:
            steps.setdefault(step, []).append(inner)

    def folder_of(step: int) -> str | None:
        if len(names := steps.get(step, [])) > 1:
            raise ReshardError(f"{folder} holds several checkpoints of step {step}: {some(names)}. Name one.")
        return names[0] if names else None

    for pointer in _POINTERS:
        if pointer in folder.folders:
            return pointer
        if pointer in folder.files:
            blob = folder.file(pointer)
            tag = blob.read(0, min(blob.size, 256)).decode("utf-8-sig", "replace").strip()
            name = tag if tag in folder.folders else folder_of(int(tag)) if tag.isdecimal() else None
            if name is None:
                raise ReshardError(f"{blob.name} names the checkpoint {tag!r}, which is not there. Name one that is.")
            return name
    return folder_of(max(steps)) if steps else None
