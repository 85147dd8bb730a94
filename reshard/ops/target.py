"""Whether a path may become a checkpoint."""

import os
from collections.abc import Iterable
from pathlib import Path

from reshard.errors import ReshardError
from reshard.formats.base import Source
from reshard.formats.detect import format_of
from reshard.storage.folder import Target
from reshard.storage.local import LocalFolder
from reshard.storage.places import PathLike, local_path
from reshard.storage.staging import LocalTarget, is_taken


def check_target(
    path: PathLike, *, overwrite: bool, source: str | None = None, source_files: Iterable[str] = ()
) -> Target:
    """Refuses a path where writing would change the source, or lose anything else."""
    given = local_path(path)
    target = Path(os.path.realpath(given))
    if source is not None:
        _check_apart(given, target, Path(os.path.realpath(source)), source)
    try:
        taken = is_taken(target)
    except OSError as error:
        raise ReshardError(f"Cannot look at {given}: {error.strerror}. Choose another target.") from None
    if os.path.ismount(target) or target == Path.cwd():
        raise ReshardError(
            f"{given} is a mount point or the working folder, and cannot be replaced. Write into a folder in it."
        )
    if not taken:
        return LocalTarget(target, overwrite)
    if not overwrite:
        raise ReshardError(f"{given} already exists. Choose another target, or replace it with --overwrite.")
    for file in source_files:  # they may be links into the target
        _check_apart(given, target, Path(os.path.realpath(file)), file)
    if target.is_dir() and not format_of(Source(LocalFolder(target))):
        raise ReshardError(f"{given} is not a checkpoint, so --overwrite will not delete it. Choose another target.")
    return LocalTarget(target, overwrite)


def _check_apart(given: Path, target: Path, source: Path, source_name: str) -> None:
    if target.is_relative_to(source) or source.is_relative_to(target):
        relation = "is" if target == source else "lies inside" if target.is_relative_to(source) else "holds"
        raise ReshardError(f"The target {given} {relation} the source {source_name}. Write beside the source instead.")
