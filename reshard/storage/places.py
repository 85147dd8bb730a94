"""From the path that a user gives to the storage behind it."""

import os
from pathlib import Path

from reshard.errors import ReshardError
from reshard.storage.folder import Folder
from reshard.storage.local import LocalFolder
from reshard.text import suggest

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    text = os.fspath(path)
    if not text or "\0" in text:
        raise ReshardError(f"{text!r} is not a path. Give the file or folder of a checkpoint.")
    if "://" in text:
        raise ReshardError(f"{text} is a URL, and reshard works on local paths. Mount it, or copy it to a disk.")
    return Path(os.path.expanduser(text))


def locate(path: PathLike) -> tuple[Folder, str | None]:
    """The folder at ``path``; or, if it is a file, the folder around it and the file's name."""
    local = local_path(path)
    if os.path.isdir(local):
        return LocalFolder(local), None
    if os.path.exists(local):
        return LocalFolder(local.parent), local.name
    neighbours = os.listdir(local.parent) if os.path.isdir(local.parent) else []
    near = suggest(local.name, sorted(name for name in neighbours if not name.startswith(".")))
    raise ReshardError(f"{local} does not exist.{near or ' Check the path.'}")
