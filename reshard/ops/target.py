"""Whether a path may become a checkpoint."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePath

from reshard.engine.budget import DEFAULT_MAX_MEMORY
from reshard.errors import ReshardError
from reshard.formats.assets import holds_assets
from reshard.formats.base import Source
from reshard.formats.detect import format_of, step_of
from reshard.storage.folder import Target, already_exists
from reshard.storage.local import LocalFolder
from reshard.storage.places import PathLike, local_path, url_of
from reshard.storage.staging import LocalTarget, is_taken


def check_target(
    path: PathLike,
    *,
    overwrite: bool,
    source: str | None = None,
    source_files: Iterable[str] = (),
    one_file: bool = False,
    upload_memory: int = DEFAULT_MAX_MEMORY // 2,
) -> Target:
    """Refuses a path where writing would change the source, or lose anything else."""
    if source is not None:
        _check_apart(path, source)
    if url := url_of(path):
        return _check_url(url, overwrite, one_file, upload_memory)
    given = local_path(path)
    target = Path(os.path.realpath(given))
    try:
        taken = is_taken(target)
    except OSError as error:
        raise ReshardError(f"Cannot look at {given}: {error.strerror}. Choose another target.") from None
    if taken and not overwrite:
        raise already_exists(given)
    if taken:
        for file in source_files:  # they may be links into the target
            _check_apart(path, file)
        _check_only_a_checkpoint(given)
    if os.path.ismount(target) or target == Path.cwd():
        raise ReshardError(
            f"{given} is a mount point or the working folder, and cannot be replaced. Write to a folder in it."
        )
    return LocalTarget(target, overwrite)


def _check_apart(target: PathLike, source: str) -> None:
    a, b = (PurePath(url_of(path) or os.path.realpath(local_path(path))) for path in (target, source))
    if a.is_relative_to(b) or b.is_relative_to(a):
        relation = "is" if a == b else "lies inside" if a.is_relative_to(b) else "holds"
        raise ReshardError(
            f"The target {os.fspath(target)} {relation} the source {source}. Write beside the source instead."
        )


def _check_only_a_checkpoint(path: Path) -> None:
    """A trainer's output folder has a model at its top, and all the run's other checkpoints inside."""
    if not path.is_dir():
        return
    folder = LocalFolder(path)
    format = format_of(Source(folder))
    if format is None:
        raise ReshardError(f"{path} is not a checkpoint, so --overwrite will not delete it. Choose another target.")
    for name in folder.folders:
        own = format.name != "hf" or name in ("sharded", ".cache") or holds_assets(name)
        if name == ".git" or not own or (step_of(name) is not None and format_of(Source(folder.folder(name)))):
            raise ReshardError(
                f"{path} also holds the folder {name}, so --overwrite will not delete it. Move that first."
            )


def _check_url(url: str, overwrite: bool, one_file: bool, memory: int) -> Target:
    if url.startswith("hf:"):
        raise ReshardError(f"{url} can only be read. Write to a folder, and send it with 'hf upload'.")
    from reshard.storage.bucket import bucket_folder
    from reshard.storage.upload import BucketTarget

    folder = bucket_folder(url)
    is_folder, is_file = bool(folder.files or folder.folders), bool(folder.prefix and folder.bucket.head(folder.prefix))
    if is_folder and folder.unfinished and not one_file:
        return BucketTarget(url, one_file, memory)
    if (is_folder or is_file) and not overwrite:
        raise already_exists(url)
    if is_folder or (is_file and not one_file):
        raise ReshardError(
            f"An object store cannot swap one folder for another, so a failure would lose {url}. "
            "Write to a new name, and delete the old one afterwards."
        )
    return BucketTarget(url, one_file, memory)
