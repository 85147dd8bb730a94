"""The files in a source's folder that no entry or asset stands for."""

import re
from collections.abc import Collection, Iterator

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import warn
from reshard.formats import bundles
from reshard.formats.base import Format
from reshard.formats.detect import Found
from reshard.formats.pytorch.rank_files.verl_write import ASSET_FOLDER
from reshard.formats.run_folders import POINTERS, step_of
from reshard.formats.safetensors import METADATA_ASSET
from reshard.storage.folder import Folder
from reshard.text import some

# These only say where a checkpoint lies, or came with its download.
_NO_CONTENT = re.compile(rf"{'|'.join(POINTERS)}|zero_to_\w+\.py|\.gitattributes|\.(git|cache)/")


def left_out(found: Found, assets: Collection[str]) -> list[str]:
    """Keys from the folder that the user gave, a folder's with a slash at its end. A run's other steps do not count."""
    format, source = found
    folders = [*source.around, *([] if source.file else [source.folder])]
    keys, prefix = [], ""
    for folder, inner in zip(folders, [*(each.name for each in folders[1:]), source.file], strict=False):
        if inner is not None:
            others = (key for key in _unread(folder, assets) if step_of(key.removesuffix("/")) is None)
            keys += [prefix + key for key in others if key.removesuffix("/") != inner]
            prefix += f"{inner}/"
        elif pattern := format.reads or format.own_files:
            keys += [prefix + key for key in _unread(folder, assets, re.compile(pattern))]
    return keys


def _unread(folder: Folder, assets: Collection[str], own: re.Pattern[str] = _NO_CONTENT, at: str = "") -> Iterator[str]:
    def is_read(key: str) -> bool:
        return bool(own.fullmatch(key) or _NO_CONTENT.fullmatch(key))

    yield from (at + name for name in folder.files if not is_read(at + name) and not _is_asset(at + name, assets))
    for name in folder.folders:
        if is_read(key := f"{at}{name}/"):
            continue
        if key == f"{ASSET_FOLDER}/" or any(asset.startswith(key) for asset in assets):
            yield from _unread(folder.folder(name), assets, own, key)
        else:
            yield key


def _is_asset(key: str, assets: Collection[str]) -> bool:
    return key in assets or key.removeprefix(f"{ASSET_FOLDER}/") in assets


def warn_of_left_out(checkpoint: Checkpoint, target: Format, files_read: Collection[str]) -> None:
    """An index may name any file, so those that the conversion does read are taken off the list."""
    read = {name.removeprefix(f"{checkpoint.location}/") for name in files_read}
    if unread := [key for key in checkpoint.left_out() if key not in read]:
        is_part = (run := checkpoint.run()) and run.trainer == "Trainer" and checkpoint.format != "trainer"
        advice = " To read the whole run, add --from trainer." if is_part else ""
        if bundles.has_index([*unread, *checkpoint.assets]) and not bundles.inner_models(checkpoint).entries:
            advice = " To read all of a folder of models, add --from bundle."
        warn(f"The source also holds {some(unread, 40)}, which the target lacks.{advice}")
    if target.one_file and (assets := [key for key in checkpoint.assets if key != METADATA_ASSET]):
        warn(f"Left out {some(assets, 40)}, for which one file has no place. To keep them, write a folder.")
