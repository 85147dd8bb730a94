"""From the path or URL that a user gives to the storage behind it. obstore and the hub's client load on demand."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from reshard.errors import InvalidError, ReshardError
from reshard.storage.folder import Folder
from reshard.storage.local import LocalFolder
from reshard.storage.staging import work_folder
from reshard.storage.union import UnionFolder
from reshard.text import brief, suggest

PathLike = str | os.PathLike[str]
BUCKET_SCHEMES = ("s3", "gs", "az")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def path_text(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise InvalidError(f"{brief(path)} is not a path. Give the path of a file or folder, as a str or a Path.")
    return text


def url_of(path: PathLike) -> str | None:
    """The URL that ``path`` is, without a slash at its end; None for a path on a disk."""
    text = path_text(path)
    scheme, separator, rest = text.partition(":/")
    if not separator or not scheme.isalnum() or scheme == "file":
        return None
    if scheme not in (*BUCKET_SCHEMES, "hf"):
        raise ReshardError(f"Cannot reach {text}. Use a path, or a URL that starts with s3://, gs://, az:// or hf://.")
    return f"{scheme}://{rest.strip('/')}"  # pathlib leaves a URL only one slash


def local_path(path: PathLike) -> Path:
    text = path_text(path).removeprefix("file://")
    if not text or "\0" in text:
        raise ReshardError(f"{text!r} is not a path. Give the file or folder of a checkpoint.")
    if url_of(text):
        raise ReshardError(f"{text} is a URL, but this needs a path on a disk. Download it, and give the copy.")
    return Path(os.path.expanduser(text))


def _absolute(path: PathLike) -> str:
    """The last name stays even if it is a link's, as it may tell the format or the step."""
    local = local_path(path).absolute()
    return os.path.join(os.path.realpath(local.parent), local.name)


@dataclass(frozen=True)
class _Anchored:
    spelling: str = field(compare=False)
    absolute: str
    thread: int = field(compare=False)

    def __fspath__(self) -> str:
        """As it was spelt while that is sure to mean the same. Another thread cannot know when its caller will move."""
        with suppress(OSError):
            if threading.get_ident() == self.thread and _absolute(self.spelling) == self.absolute:
                return self.spelling
        return self.absolute

    def __str__(self) -> str:
        return self.spelling


def anchored(path: PathLike) -> PathLike:
    """``path`` for use after the call has returned, when the process may have another working folder."""
    if isinstance(path, _Anchored):
        return path
    with suppress(ReshardError):  # what is no path on a disk is dealt with where it is used
        return _Anchored(path_text(path), _absolute(path), threading.get_ident())
    return path


def base_name(path: PathLike) -> str:
    return (url_of(path) or str(local_path(path))).rpartition("/")[2]


def remote_folder(url: str) -> Folder:
    if url.startswith("hf:"):
        from reshard.storage.hub import hub_folder

        return hub_folder(url)
    from reshard.storage.bucket import bucket_folder

    return bucket_folder(url)


def locate(path: PathLike) -> tuple[Folder, str | None]:
    """The folder at ``path``; or, if it is a file, the folder around it and the file's name."""
    if url := url_of(path):
        return _locate_remote(url)
    local = local_path(path)
    if os.path.isdir(local):
        return LocalFolder(local), None
    if os.path.exists(local):
        return LocalFolder(local.parent), local.name
    if _HUB_NAME.fullmatch(name := path_text(path)) and not os.path.exists(local.parent):
        raise ReshardError(f"{name} does not exist. Check the path, or for a model on the Hub, write hf://{name}.")
    listable = os.path.isdir(local.parent) and os.access(local.parent, os.R_OK)
    raise _not_found(local, local.name, os.listdir(local.parent) if listable else [])


def _locate_remote(url: str) -> tuple[Folder, str | None]:
    folder = remote_folder(url)
    parent = folder.parent
    # Ask the folder itself first: a bucket's policy may let the user list it and nothing around it.
    if str(parent) == str(folder) or (not url.startswith("hf:") and (folder.files or folder.folders)):
        return folder, None
    if folder.name in parent.files:
        return parent, folder.name
    if folder.name in parent.folders:
        return folder, None
    raise _not_found(url, folder.name, [*parent.files, *parent.folders])


def _not_found(path: object, name: str, neighbours: Sequence[str]) -> ReshardError:
    if work_folder(Path(name or "_")).name in neighbours:
        return ReshardError(
            f"{path} does not exist yet: it is being written, or its writer was interrupted. Finish it first."
        )
    near = suggest(name, sorted(other for other in neighbours if not other.startswith(".")))
    return ReshardError(f"{path} does not exist.{near or ' Check the path.'}")


def locate_together(path: PathLike, others: Sequence[PathLike]) -> tuple[Folder, str | None]:
    """Like ``locate``, with the files of other folders added."""
    folder, file = locate(path)
    return (UnionFolder([folder, *(locate(other)[0] for other in others)]) if others else folder), file
