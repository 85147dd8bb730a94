"""Downloads that are still under way, or that fetched something else than the file."""

from reshard.errors import DamagedError
from reshard.storage.blob import Blob
from reshard.storage.folder import Folder

_BESIDE = ".aria2"  # the file has its name and full size from the start, and is filled in any order
UNFINISHED_SUFFIXES = (_BESIDE, ".crdownload", ".download", ".incomplete", ".part", ".partial")
_PLACEHOLDERS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run 'git lfs pull' in its repository.",
    b"<!doctype html": "is a web page, not a checkpoint. Download the raw file instead.",
    b"<html": "is a web page, not a checkpoint. Download the raw file instead.",
}


def finished_file(folder: Folder, key: str) -> Blob:
    """Refuses one that a file beside it shows to be unfinished."""
    blob = folder.file(key)
    for suffix in UNFINISHED_SUFFIXES:
        if key + suffix in folder.files and (key not in folder.files or suffix == _BESIDE):
            raise DamagedError(
                f"{blob.name} is only half downloaded: {key + suffix} is there. Finish the download.", blob.name
            )
    return blob


def refuse_placeholder(blob: Blob) -> None:
    if not blob.size:
        raise DamagedError(f"{blob.name} is empty: its download or save did not finish. Get it again.", blob.name)
    start = blob.read(0, min(blob.size, 32)).lower()
    for sign, problem in _PLACEHOLDERS.items():
        if start.startswith(sign):
            raise DamagedError(f"{blob.name} {problem}", blob.name)
