"""Files whose download is still under way, which only a file beside them shows."""

from reshard.errors import DamagedError
from reshard.storage.blob import Blob
from reshard.storage.folder import Folder

_BESIDE = ".aria2"  # the file has its name and full size from the start, and is filled in any order
UNFINISHED_SUFFIXES = (_BESIDE, ".crdownload", ".download", ".incomplete", ".part", ".partial")


def finished_file(folder: Folder, key: str) -> Blob:
    blob = folder.file(key)
    for suffix in UNFINISHED_SUFFIXES:
        if key + suffix in folder.files and (key not in folder.files or suffix == _BESIDE):
            raise DamagedError(
                f"{blob.name} is only half downloaded: {key + suffix} is there. Finish the download.", blob.name
            )
    return blob
