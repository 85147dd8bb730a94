"""Files that only stand in for the one that the user meant to download."""

from reshard.errors import DamagedError
from reshard.storage.blob import Blob

_SIGNS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run 'git lfs pull' in its repository.",
    b"<!doctype html": "is a web page, not a checkpoint. Download the raw file instead.",
    b"<html": "is a web page, not a checkpoint. Download the raw file instead.",
}


def refuse_placeholder(blob: Blob) -> None:
    if not blob.size:
        raise DamagedError(f"{blob.name} is empty: its download or save did not finish. Get it again.", blob.name)
    start = blob.read(0, min(blob.size, 32)).lower()
    for sign, problem in _SIGNS.items():
        if start.startswith(sign):
            raise DamagedError(f"{blob.name} {problem}", blob.name)
