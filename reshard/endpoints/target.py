"""Whether a path may become a checkpoint."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from reshard.engine.budget import DEFAULT_MAX_MEMORY
from reshard.errors import ReshardError
from reshard.formats import bundles
from reshard.formats.base import Format, Source
from reshard.formats.detect import foreign_entries, format_of
from reshard.formats.registry import target_format
from reshard.storage import posix
from reshard.storage.local import LocalFolder
from reshard.storage.places import PathLike, base_name, local_path, url_of
from reshard.storage.staging import LocalTarget, MountedTarget, is_taken
from reshard.storage.target import Target, already_exists
from reshard.text import some


def format_for(path: PathLike, to: str | None, *, overwrite: bool) -> Format:
    """Who has swapped the paths, or forgotten the target, must not be led on to --to and then to --overwrite."""
    name = base_name(path)
    try:
        return target_format(None if to is None else str(to), name)
    except ReshardError as error:
        if to is None and not overwrite and not url_of(path):
            with _looking_at(path):
                if is_taken(local_path(path)):
                    raise ReshardError(
                        f"The target is the last path, and {os.fspath(path)} already exists. Check the order of the "
                        f"paths. {error}"
                    ) from None
        raise


def check_target(
    path: PathLike,
    *,
    overwrite: bool,
    sources: Iterable[PathLike] = (),
    one_file: bool = False,
    format: Format | None = None,
    upload_memory: int = DEFAULT_MAX_MEMORY // 2,
) -> Target:
    """Refuses a path where writing would change the source, or lose anything else."""
    with _looking_at(path):
        for source in sources:
            _check_apart(path, source)
        if url := url_of(path):
            return _check_url(url, overwrite, one_file, upload_memory)
        return _check_path(local_path(path), overwrite, one_file, format)


def check_holds_no_source(path: PathLike, source_files: Iterable[str]) -> None:
    """A source that lies elsewhere may still have links into a target that is about to be replaced."""
    with _looking_at(path):
        if not url_of(path) and os.path.exists(local_path(path)):
            for file in source_files:
                _check_apart(path, file)


@contextmanager
def _looking_at(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReshardError(f"Cannot look at {os.fspath(path)}: {error.strerror}. Choose another target.") from None


def _check_path(given: Path, overwrite: bool, one_file: bool, format: Format | None) -> Target:
    target = Path(os.path.realpath(given))
    if is_taken(target):
        if not overwrite:
            raise already_exists(given)
        if target.is_dir():
            _check_only_a_checkpoint(given, one_file, format)
    if os.path.ismount(target) or (target.exists() and target.samefile(".")):
        raise ReshardError(f"{given} is a mount point or the working folder, which must stay. Write to a folder in it.")
    if posix.network_file_system(target) == "fuse":
        return MountedTarget(target, overwrite, one_file)
    return LocalTarget(target, overwrite)


def _check_apart(target: PathLike, source: PathLike) -> None:
    a, b = (PurePath(url_of(path) or os.path.realpath(local_path(path))) for path in (target, source))
    if a.is_relative_to(b) or b.is_relative_to(a):
        relation = "is" if a == b else "lies inside" if a.is_relative_to(b) else "holds"
        raise ReshardError(
            f"The target {os.fspath(target)} {relation} the source {os.fspath(source)}. Write beside it instead."
        )


def _check_only_a_checkpoint(path: Path, one_file: bool, new: Format | None) -> None:
    folder = LocalFolder(path)
    format = format_of(Source(folder), new if new and new.on_request else bundles.FORMAT)
    if format is None or one_file:
        problem = "is a folder, and the target is one file" if one_file else "is not a checkpoint"
        raise ReshardError(f"{path} {problem}, so --overwrite will not delete it. Choose another target.")
    if others := foreign_entries(folder, format):
        raise ReshardError(f"{path} also holds {some(others)}, so --overwrite will not delete it. Move those first.")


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
