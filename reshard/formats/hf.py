"""A Hugging Face folder: weights in one file, or in several with an index, beside the config and the tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import msgspec

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint, as_entries
from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.tensor import main_dtype
from reshard.engine.sink import Sink
from reshard.errors import DamagedError, ReshardError, damaged, parsing, warn
from reshard.formats import safetensors
from reshard.formats.assets import asset_documents, find_assets
from reshard.formats.base import Format, Source, WriteOptions, warn_of_dropped_objects
from reshard.formats.downloads import UNFINISHED_SUFFIXES, finished_file, refuse_placeholder
from reshard.formats.last_files import TRAINER_FILES, LastFile
from reshard.formats.parts import joined
from reshard.formats.pytorch import save_file
from reshard.models.ties import without_tied_head
from reshard.storage.folder import Folder
from reshard.text import some

DEFAULT_MAX_SHARD_SIZE = 5 * 10**9
_USUAL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")
_SINGLE = re.compile(
    rf"(?P<stem>{'|'.join(_USUAL_STEMS)}|adapter_model)(?P<variant>\.[\w-]+)?\.(?P<kind>safetensors|bin)"
)
_INDEX = re.compile(r"(?P<stem>.+)\.(?P<kind>safetensors|bin)(?P<early>\.[\w-]+)?\.index(?P<variant>\..+)?\.json")
_NUMBERED = re.compile(r"(?P<stem>.+)-\d{5,}-of-\d{5,}(?:\.[\w-]+)?\.(?P<kind>safetensors|bin)")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def main_files(folder: Folder) -> list[re.Match[str]]:
    """For each set of weights, its index or its only file."""
    names = (name for name in folder.files if not _NUMBERED.fullmatch(name))
    return [match for name in names if (match := _SINGLE.fullmatch(name) or _INDEX.fullmatch(name))]


def _detect(source: Source) -> bool:
    if source.file in (None, CONFIG):
        unfinished = (name.rpartition(".")[0] for name in source.folder.files if name.endswith(UNFINISHED_SUFFIXES))
        names = [*source.folder.files, *unfinished]
    else:
        names = [source.file]
    return any(pattern.fullmatch(name) for name in names for pattern in (_SINGLE, _INDEX, _NUMBERED))


def _read(source: Source) -> Checkpoint:
    return _read_set(source.folder, _chosen(source))


def read_weights(folder: Folder) -> Checkpoint:
    """Those that transformers would load, with no word of any others."""
    if not (found := main_files(folder)):
        raise ReshardError(f"{folder} holds no weights. Give the folder of the whole model.")
    return _read_set(folder, min(found, key=_preference)[0])


def _read_set(folder: Folder, name: str) -> Checkpoint:
    if _INDEX.fullmatch(name):
        checkpoint = _read_indexed(folder, name)
    elif name.endswith(".bin"):
        checkpoint = save_file.read_file(finished_file(folder, name))
    else:
        checkpoint = safetensors.read_lone_file(finished_file(folder, name)).checkpoint(FORMAT.name, str(folder))
    return replace(checkpoint, format=FORMAT.name, location=str(folder), assets=find_assets(folder))


def is_saved_model(checkpoint: Checkpoint) -> bool:
    """Whether it is what ``save_pretrained`` wrote, even after a stop in another format, and not a job's state."""
    is_flat = all(len(entry.path) < 2 for entry in checkpoint.entries.values())
    return checkpoint.format == FORMAT.name or (CONFIG in checkpoint.assets and is_flat)


def _preference(match: re.Match[str]) -> tuple[bool, bool, bool]:
    """What transformers would load comes first: the usual name, no variant, and safetensors."""
    variant = match["variant"] or match.groupdict().get("early")
    return match["stem"] not in _USUAL_STEMS, bool(variant), match["kind"] == "bin"


def _chosen(source: Source) -> str:
    folder, found = source.folder, main_files(source.folder)
    if source.file in [match[0] for match in found]:
        return str(source.file)
    if _NUMBERED.fullmatch(source.file or ""):  # it stands for the set that it belongs to
        indexes = [match[0] for match in found if match.re is _INDEX]
        if listing := [name for name in indexes if source.file in _index(folder, name).weight_map.values()]:
            return listing[0]
        found = []
    if not found:
        _refuse_without_main_file(source)
    best = min(map(_preference, found))
    names = [match[0] for match in found if _preference(match) == best]
    if len(names) > 1:
        raise ReshardError(f"{folder} holds several sets of weights: {some(names)}. Name the file to read.")
    if others := [match[0] for match in found if match[0] not in names]:
        warn(f"{folder} holds several sets of weights. Reading {names[0]}; to read {some(others)}, name the file.")
    return names[0]


def _refuse_without_main_file(source: Source) -> NoReturn:
    folder = source.folder
    for name in folder.files:
        if name.endswith(UNFINISHED_SUFFIXES):
            finished_file(folder, name.rpartition(".")[0])
    part = next(filter(None, map(_NUMBERED.fullmatch, [source.file or "", *folder.files])), None)
    index = f"{part['stem']}.{part['kind']}.index.json" if part else "model.safetensors"
    if index in folder.files:
        raise ReshardError(f"{folder.file(index).name} does not list {source.file}. Name the index, or the folder.")
    raise damaged(folder.file(index).name, "is missing")


def _index(folder: Folder, name: str) -> _Index:
    blob = finished_file(folder, name)
    refuse_placeholder(blob)
    with parsing(blob.name, "an index of weights"):
        return msgspec.convert(json.loads(blob.read()), _Index)


def _read_indexed(folder: Folder, index_name: str) -> Checkpoint:
    index = _index(folder, index_name)
    if not index.weight_map:
        raise damaged(folder.file(index_name).name, "lists no tensors")
    names_by_file: dict[str, list[str]] = {}
    for name, key in index.weight_map.items():
        names_by_file.setdefault(key, []).append(name)

    parts, written_by_dcp = [], False
    for key, names in sorted(names_by_file.items()):
        file = folder.file(key).name
        try:
            if key.endswith(".safetensors"):
                content = safetensors.read_whole_tensors(finished_file(folder, key))
                written_by_dcp |= content.shard_offsets is not None
                part = content.checkpoint(FORMAT.name, file)
            else:
                part = save_file.read_file(finished_file(folder, key))
        except DamagedError as error:
            lost = {name: DamagedError(f"Cannot read tensor {name!r}: {error}", error.file) for name in names}
        else:
            # The index decides between files that have the same name.
            parts.append(part.only({name for name in part.entries if index.weight_map.get(name, key) == key}))
            absent = sorted(set(names) - set(part.names))
            lost = {name: damaged(file, f"lacks tensor {name!r}, which the index places in it") for name in absent}
        parts.append(Checkpoint(FORMAT.name, file, as_entries(lost)))
    whole = joined(FORMAT.name, str(folder), parts)

    # Without save_distributed, the ranks of DCP's writer overwrite each other's files. Only this total shows it.
    total = (index.metadata or {}).get("total_size")
    if written_by_dcp and not whole.damage and total not in (None, sum(t.nbytes for t in whole.tensors.values())):
        raise DamagedError(
            f"{folder} holds only one rank's shards: its files have fewer bytes than {index_name} says. "
            "Save the checkpoint again, with save_distributed=True."
        )
    return whole


def _deal_into_files(nbytes: Mapping[str, int], max_shard_size: int | None, stem: str) -> dict[str, list[str]]:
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
        return {f"{stem}.safetensors": groups[0]}
    return {f"{stem}-{number:05}-of-{len(groups):05}.safetensors": names for number, names in enumerate(groups, 1)}


def is_adapter(checkpoint: Checkpoint) -> bool:
    """A run may have left the model's config beside its adapter's."""
    if "adapter_config.json" not in checkpoint.assets:
        return False
    parts = {part for name in checkpoint.tensors for part in name.split(".")}
    return CONFIG not in checkpoint.assets or ("base_layer" not in parts and any(p.startswith("lora_") for p in parts))


def _stem(checkpoint: Checkpoint) -> str:
    """transformers, diffusers and PEFT each look for weights under a name of their own."""
    if is_adapter(checkpoint):
        return "adapter_model"
    return "diffusion_pytorch_model" if "_diffusers_version" in (checkpoint.config() or {}) else "model"


def _warn_of_narrower_config(checkpoint: Checkpoint) -> None:
    """transformers 5 loads weights in the config's dtype, and rounds them without a word."""
    config = checkpoint.config() or {}
    named = DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))
    found = main_dtype(checkpoint.tensors.values())
    if named and found and named is not found and found.is_castable and named.itemsize <= found.itemsize:
        warn(
            f"The weights are {found}, but {CONFIG} says {named}, to which transformers will round them. "
            f"To make them agree, add --dtype {found} or --dtype {named}."
        )


def _write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    warn_of_dropped_objects(checkpoint, "a Hugging Face folder")
    if CONFIG not in checkpoint.assets and _stem(checkpoint) == "model":
        warn(f"The source has no {CONFIG}, which transformers needs. Add it and the tokenizer with --assets-from DIR.")
    _warn_of_narrower_config(checkpoint)
    return _write_as_it_is(without_tied_head(checkpoint), options)


def _write_as_it_is(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    stem, tensors = _stem(checkpoint), checkpoint.tensors
    files = _deal_into_files({name: tensor.nbytes for name, tensor in tensors.items()}, options.max_shard_size, stem)

    def documents() -> Iterator[tuple[str, bytes]]:
        yield from asset_documents(checkpoint)
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
                "weight_map": {name: key for key, names in files.items() for name in names},
            }
            yield f"{stem}.safetensors.index.json", f"{json.dumps(index, indent=2, sort_keys=True)}\n".encode()

    sink = safetensors.write_files({key: {name: tensors[name] for name in names} for key, names in files.items()})
    return replace(sink, documents=documents)


# A model's config comes before its weights, but PEFT saves an adapter's after them.
_PEFT_CONFIG = LastFile(
    ("adapter_config.json",),
    lambda folder, _: any(name in folder.files for name in ("adapter_model.safetensors", "adapter_model.bin")),
    binds_later_steps=lambda _: False,
)
FORMAT: Format = Format(
    "hf",
    _detect,
    _read,
    _write,
    own_files=r"\w*model\b.*\.(safetensors|bin)",
    reads=rf"(.*/)?(({'|'.join(_USUAL_STEMS)}|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)|.*\.index\..*json)",
    last_files=(_PEFT_CONFIG, *TRAINER_FILES),
)
CHECKED_MODEL = replace(FORMAT, write=_write_as_it_is)  # for one whose ties and config are settled
