"""A run folder holds checkpoints side by side, each named after its step, like ``step_1000`` or ``checkpoint-1000``."""

import re
from collections.abc import Iterable

from reshard.errors import ReshardError, warn
from reshard.storage.blob import Blob
from reshard.storage.folder import Folder
from reshard.text import some

POINTERS = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")  # they name the step to resume from
NUMBER = re.compile(r"\d+")
_STEP = re.compile(r"(?:(?:global[_-]?)?step|iter(?:ation)?|checkpoint|ckpt|epoch)?[_=-]?(\d+)(?:\.zarr)?")


def step_of(name: str) -> int | None:
    """The training step in a name such as ``step_1000``, ``iter_0001000`` or ``checkpoint-1000``."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def series_of(name: str) -> str:
    """What the names of one series of checkpoints have in common, such as ``step_N``."""
    return NUMBER.sub("N", name)


def warn_of_mixed_series(run: Folder, names: Iterable[str]) -> None:
    if len(series := set(map(series_of, names))) > 1:
        warn(f"{run} holds several series: {some(sorted(series))}. Taking the highest number of any of them.")


def pointer_text(pointer: Blob) -> str:
    return pointer.read(0, min(pointer.size, 256)).decode("utf-8-sig", "replace").strip()


def pointed_at(run: Folder) -> str | None:
    """The subfolder that the run's own pointer names."""
    for pointer in POINTERS:
        if pointer in run.folders:
            return pointer
        if pointer in run.files:
            tag = pointer_text(blob := run.file(pointer))
            name = tag if tag in run.folders else folder_of_step(run, int(tag)) if tag.isdecimal() else None
            if name is None:
                raise ReshardError(f"{blob.name} names the checkpoint {tag!r}, which is not there. Name one that is.")
            return name
    return None


def folder_of_step(run: Folder, step: int) -> str | None:
    if len(names := [name for name in run.folders if step_of(name) == step]) > 1:
        raise ReshardError(f"{run} holds several checkpoints of step {step}: {some(names)}. Name one.")
    return names[0] if names else None
