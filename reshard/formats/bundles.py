"""Folders of several models: a diffusers pipeline, or a sentence-transformers model with dense layers.

Each inner model's entries go under its folder's name, as in ``unet.conv_in.weight``, and its files are assets like
``unet/config.json``. A model at the top keeps its names.

Unless the whole is asked for, a folder with one model, or with one at its top, opens as that model.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint, Entry
from reshard.engine.sink import Sink
from reshard.errors import DamagedError, parsing
from reshard.formats import hf
from reshard.formats.assets import asset_documents, find_assets
from reshard.formats.base import Format, Source, WriteOptions
from reshard.formats.parts import joined, side_by_side, under
from reshard.storage.blob import Extent
from reshard.storage.folder import Folder

_PIPELINE, _MODULES = "model_index.json", "modules.json"
_MAX_DEPTH = 2  # a router's modules have folders of their own


def _inner_folders(folder: Folder, at: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Folder]]:
    for name in folder.folders if depth else ():
        if not name.startswith("."):
            yield at + name, (inner := folder.folder(name))
            yield from _inner_folders(inner, f"{at}{name}/", depth - 1)


def listed_folders(folder: Folder) -> list[str]:
    """The folders that the library will load. Others may be a run's steps, or exports for ONNX."""
    blob = folder.file(_PIPELINE if _PIPELINE in folder.files else _MODULES)
    with parsing(blob.name, "a list of a model's parts"):
        index = json.loads(blob.read())
        if _PIPELINE in folder.files:
            return [key for key, part in index.items() if isinstance(part, list) and len(part) == 2 and all(part)]
        return [module["path"] for module in index if module["path"]]


def _parts(folder: Folder) -> dict[str, Folder]:
    listed = listed_folders(folder)
    return {key: inner for key, inner in _inner_folders(folder) if key.partition("/")[0] in listed}


def has_index(files: Collection[str]) -> bool:
    return _PIPELINE in files or _MODULES in files


def _lacking(folder: Folder) -> list[str]:
    """sentence-transformers also lists modules that save nothing."""
    return [key for key in listed_folders(folder) if key not in folder.folders] if _PIPELINE in folder.files else []


def is_bundle(source: Source) -> bool:
    folder = source.folder
    if source.file or not has_index(folder.files):
        return False
    try:
        return any(hf.FORMAT.detect(Source(each)) for each in _parts(folder).values())
    except DamagedError:  # some other file of that name
        return False


def _read(source: Source) -> Checkpoint:
    folder, parts = source.folder, _parts(source.folder)
    if lacking := _lacking(folder):
        raise DamagedError(f"{folder} has no folder {lacking[0]}, which {_PIPELINE} lists. Copy it there.", str(folder))
    models = [hf.FORMAT.read(Source(folder, CONFIG))] if hf.main_files(folder) else []
    assets = find_assets(folder)
    for key, inner in parts.items():
        assets |= {f"{key}/{name}": asset for name, asset in find_assets(inner).items()}
        # In a pipeline, only models have a config of that name: without weights, its download did not finish.
        if hf.FORMAT.detect(Source(inner)) or (_PIPELINE in folder.files and CONFIG in inner.files):
            models.append(under(_key(key), hf.FORMAT.read(Source(inner, CONFIG))))
    return replace(joined(hf.FORMAT.name, str(folder), models), assets=assets)


def _key(folder: str) -> str:
    return folder.replace("/", ".")


def inner_models(checkpoint: Checkpoint) -> Checkpoint:
    prefixes = tuple(f"{_key(folder)}." for folder in _model_folders(checkpoint))
    return checkpoint.only({name for name in checkpoint.entries if name.startswith(prefixes)})


def _write(top: Format, checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    assert hf.FORMAT.write and top.write
    folders = _model_folders(checkpoint)
    if not folders:
        return top.write(checkpoint, options)
    sinks, rest = [], checkpoint
    for folder in folders:
        prefix = f"{_key(folder)}."
        own = {name: entry.value for name, entry in rest.entries.items() if name.startswith(prefix)}
        entries = {name.removeprefix(prefix): Entry((), value) for name, value in own.items()}
        assets = _assets_in(rest, folder)
        sinks.append((f"{folder}/", hf.FORMAT.write(replace(checkpoint, entries=entries, assets=assets), options)))
        others = {key: asset for key, asset in rest.assets.items() if not key.startswith(f"{folder}/")}
        rest = replace(rest.without(own), assets=others)
    if rest.entries:
        return side_by_side([*sinks, ("", top.write(rest, options))])
    return side_by_side(sinks, lambda: asset_documents(rest))


def _model_folders(checkpoint: Checkpoint) -> Collection[str]:
    """The innermost first."""
    if not has_index(checkpoint.assets):
        return []
    folders = sorted({key.rpartition("/")[0] for key in checkpoint.assets} - {""}, reverse=True)
    with_weights = [each for each in folders if any(name.startswith(f"{_key(each)}.") for name in checkpoint.tensors)]
    return [each for each in with_weights if not any(other.startswith(f"{each}/") for other in with_weights)]


def _assets_in(checkpoint: Checkpoint, folder: str) -> dict[str, Callable[[], Extent]]:
    prefix = f"{folder}/"
    return {key.removeprefix(prefix): asset for key, asset in checkpoint.assets.items() if key.startswith(prefix)}


FORMAT = replace(hf.FORMAT, name="bundle", detect=is_bundle, read=_read, write=None, on_request=True)
# For a Hugging Face target, which reads a bundle without --from. A download of one of its folders stays that model.
IF_WHOLE = replace(FORMAT, detect=lambda source: is_bundle(source) and not _lacking(source.folder))
# The format "hf" of the registry: that of one model, but its writer puts inner models back into their folders.
HF = replace(hf.FORMAT, write=partial(_write, hf.FORMAT))
AROUND_CHECKED_MODEL = replace(HF, write=partial(_write, hf.CHECKED_MODEL))
