"""A Hugging Face folder: weights in one file, or in several with an index, beside the config and the tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError, ReshardError, damaged, parsing, warn
from reshard.formats import safetensors
from reshard.formats.assets import asset_documents, find_assets
from reshard.formats.base import Format, Sink, Source, WriteOptions, warn_of_dropped_objects
from reshard.storage.folder import Folder
from reshard.text import some
from reshard.transforms.ties import without_tied_head

DEFAULT_MAX_SHARD_SIZE = 5 * 10**9
_WEIGHTS = "model.safetensors"
_INDEX = re.compile(r".+\.safetensors\.index(\..+)?\.json")
_NUMBERED = re.compile(r"(?P<stem>.+)-(?P<number>\d{5,})-of-(?P<total>\d{5,})(?P<suffix>\.safetensors)")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _entry_points(source: Source) -> list[str]:
    """The files from which a whole set of weights can be read."""
    files = source.folder.files
    found = [name for name in files if _INDEX.fullmatch(name) or name == _WEIGHTS]
    if source.file in found:
        return [source.file]
    return found if source.file in (None, CONFIG) or _NUMBERED.fullmatch(source.file or "") else []


def _detect(source: Source) -> bool:
    return bool(_entry_points(source)) or any(
        map(_NUMBERED.fullmatch, [source.file] if source.file else source.folder.files)
    )


def _read(source: Source) -> Checkpoint:
    folder, entry_points = source.folder, _entry_points(source)
    if not entry_points:
        raise damaged(folder.file(f"{_WEIGHTS}.index.json").name, "is missing")
    if len(entry_points) > 1:
        raise ReshardError(f"{folder} holds several sets of weights: {some(entry_points)}. Name the file to read.")
    if entry_points == [_WEIGHTS]:
        checkpoint = Checkpoint(FORMAT.name, str(folder), safetensors.read_file(folder.file(_WEIGHTS)).tensors)
    else:
        checkpoint = _read_indexed(folder, entry_points[0])
    return replace(checkpoint, assets=find_assets(folder))


def _read_indexed(folder: Folder, index_name: str) -> Checkpoint:
    index = folder.file(index_name)
    with parsing(index.name, "an index of weights"):
        weight_map = msgspec.convert(json.loads(index.read()), _Index).weight_map
    names_by_file: dict[str, list[str]] = {}
    for name, key in weight_map.items():
        names_by_file.setdefault(key, []).append(name)

    tensors: dict[str, Tensor] = {}
    damage: dict[str, DamagedError] = {}
    for key, names in sorted(names_by_file.items()):
        blob = folder.file(key)
        try:
            found = safetensors.read_file(blob).tensors
        except DamagedError as error:
            damage |= {name: DamagedError(f"Cannot read tensor {name!r}: {error}", error.file) for name in names}
            continue
        tensors |= {name: tensor for name, tensor in found.items() if weight_map.get(name, key) == key}
        for name in names:
            if name not in found:
                damage[name] = damaged(blob.name, f"lacks tensor {name!r}, which the index places in it")
    return Checkpoint(FORMAT.name, str(folder), tensors, damage=damage)


def deal_into_files(nbytes: Mapping[str, int], max_shard_size: int | None) -> dict[str, list[str]]:
    """File names and their tensors, in order. A tensor larger than the limit gets a file of its own."""
    groups: list[list[str]] = [[]]
    filled = 0
    for name, size in nbytes.items():
        if groups[-1] and filled + size > (max_shard_size or DEFAULT_MAX_SHARD_SIZE):
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {_WEIGHTS: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": names for number, names in enumerate(groups, 1)}


def _write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    warn_of_dropped_objects(checkpoint, "a Hugging Face folder")
    if CONFIG not in checkpoint.assets:
        warn(f"The source has no {CONFIG}, which transformers needs. Add it and the tokenizer with --assets-from DIR.")
    tensors = without_tied_head(checkpoint).tensors
    files = deal_into_files({name: tensor.nbytes for name, tensor in tensors.items()}, options.max_shard_size)

    def documents() -> Iterator[tuple[str, bytes]]:
        yield from asset_documents(checkpoint)
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
                "weight_map": {name: key for key, names in files.items() for name in names},
            }
            yield f"{_WEIGHTS}.index.json", f"{json.dumps(index, indent=2, sort_keys=True)}\n".encode()

    sink = safetensors.write_files({key: {name: tensors[name] for name in names} for key, names in files.items()})
    return replace(sink, documents=documents)


FORMAT: Format = Format("hf", _detect, _read, _write)
