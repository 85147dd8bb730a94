"""Run folders: checkpoints side by side, each named after its step, like ``step_1000`` or ``checkpoint-1000``."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from reshard.errors import DamagedError, InvalidError, ReshardError, ReshardWarning, warn
from reshard.formats.base import Format, Source
from reshard.formats.detect import format_of, step_of
from reshard.storage.folder import Folder
from reshard.storage.local import LocalFolder
from reshard.storage.places import PathLike, base_name, local_path, remote_folder, url_of
from reshard.storage.staging import PARTIAL_SUFFIX, LocalStaging


def _steps(run: Folder) -> list[tuple[int, str]]:
    """Newest first."""
    return sorted(((step, name) for name in run.folders if (step := step_of(name)) is not None), reverse=True)


def _parts(folder: Folder, depth: int = 1) -> Iterator[tuple[Format, Source]]:
    """The checkpoint that a folder is, or else those that it holds, such as a model's and an optimizer's."""
    if format := format_of(Source(folder)):
        yield format, Source(folder)
    elif depth:
        files = (Source(folder, name) for name in folder.files)
        yield from ((format, file) for file in files if (format := format_of(file)))
        yield from (part for name in folder.folders for part in _parts(folder.folder(name), depth - 1))


def _flaw(folder: Folder) -> str | None:
    """Why a folder is no complete checkpoint, as far as its metadata shows."""
    if folder.unfinished or any(name.endswith(PARTIAL_SUFFIX) for name in folder.folders):
        return "Its save has not finished."
    try:
        parts = [format.read(source) for format, source in _parts(folder)]
    except DamagedError as error:
        return str(error)
    damage = (str(error) for part in parts for error in part.damage.values())
    return next(damage, None) if parts else "It holds no checkpoint."


def latest_checkpoint(run: PathLike) -> str | None:
    """The complete checkpoint with the highest step in the folder ``run``. None if there is none, or no such folder."""
    url = url_of(run)
    if url is None and not os.path.lexists(local_path(run)):
        return None
    folder = remote_folder(url) if url else LocalFolder(local_path(run))
    for _, name in _steps(folder):
        if (flaw := _flaw(folder.folder(name))) is None:
            return str(folder.folder(name))
        warn(f"Passed over {folder.folder(name)}. {flaw}")
    return None


def check_keep(keep: int) -> None:
    if type(keep) is not int or keep < 1:
        raise InvalidError(f"The number of checkpoints to keep must be 1 or more, not {keep!r}.")


def run_folder_of(checkpoint: PathLike) -> Path:
    if step_of(base_name(checkpoint)) is None:
        raise InvalidError(
            f"keep_last orders checkpoints by step, and {checkpoint} names none. Call it like step_1000."
        )
    return local_path(checkpoint).parent


def prune_checkpoints(run: PathLike, keep: int, *, up_to: PathLike | None = None) -> list[str]:
    """Delete all but the ``keep`` newest complete checkpoints in ``run``, and what interrupted saves have left.

    Checkpoints later than ``up_to`` are neither counted nor deleted. Nor is a save under way, a link, or anything
    that is no complete checkpoint. Call it on one rank. Returns the paths of the deleted checkpoints.
    """
    check_keep(keep)
    root = local_path(run)
    if not os.path.lexists(root):
        return []
    for target in _interrupted(LocalFolder(root)):
        with suppress(ReshardError), warnings.catch_warnings(action="ignore", category=ReshardWarning):
            LocalStaging(target, overwrite=True).close(None)  # which refuses while another process holds the lock

    folder, last = LocalFolder(root), None if up_to is None else step_of(base_name(up_to))
    names = [name for step, name in _steps(folder) if last is None or step <= last]
    complete = [root / name for name in names if _flaw(folder.folder(name)) is None]
    doomed = [path for path in complete[keep:] if not path.is_symlink()]
    for path in doomed:
        _delete(path)
    return [str(path) for path in doomed]


def _interrupted(run: LocalFolder) -> Iterator[Path]:
    for name in run.folders:
        target = name[1:].removesuffix(PARTIAL_SUFFIX)
        if name == f".{target}{PARTIAL_SUFFIX}" and step_of(target) is not None:
            yield run.path / target


def _delete(path: Path) -> None:
    """Out of sight in one step first, so that a crash leaves no half of a checkpoint under its name."""
    with LocalStaging(path, overwrite=True) as staging:
        try:
            path.rename(staging.root)
        except OSError as error:
            raise ReshardError(f"Cannot delete {path}: {error.strerror}. Check the folder's permissions.") from None
