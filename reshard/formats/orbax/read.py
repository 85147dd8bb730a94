"""Reading Orbax: one item that is a tree of arrays, or a step folder of several items."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial, reduce
from operator import getitem
from typing import Any

import msgspec

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError, damaged, parsing, warn
from reshard.formats.assets import find_assets
from reshard.formats.base import Source
from reshard.formats.entries import Entries
from reshard.formats.foreign_zarr.array import Store, ZarrTensor, file_in
from reshard.formats.foreign_zarr.metadata import V2_ARRAY, V3_NODE, array_metadata, load_json, read_json
from reshard.formats.orbax.ocdbt import MANIFEST, Ocdbt
from reshard.formats.orbax.random_keys import read_random_keys
from reshard.formats.orbax.shardings import SHARDING, partition_spec, read_specs
from reshard.formats.orbax.tree import (
    COMMITTED,
    CUSTOM_METADATA,
    EMPTY_VALUES,
    JSON_ITEM,
    METADATA,
    STEP_METADATA,
    STRINGS,
    LeafValue,
    TreeMetadata,
    string_keys,
)
from reshard.formats.unsupported import UnsupportedError
from reshard.storage.folder import Folder
from reshard.text import count, some

TREE_FILES = (METADATA, SHARDING, MANIFEST)
_UNFINISHED = ".orbax-checkpoint-tmp"
_TREE_HANDLER = re.compile(r"\.(Standard|PyTree)(Checkpoint)?Handler$")
_JSON_FILES = (JSON_ITEM, "metrics", "data.json")  # of JsonSave, of a manager's metrics, and of orbax.checkpoint.v1


def _is_tree(folder: Folder) -> bool:
    return any(file in folder.files for file in TREE_FILES)


class _TreeItem:
    def __init__(self, folder: Folder, fill_missing_chunks: bool) -> None:
        self._folder = folder
        if METADATA not in folder.files:
            raise DamagedError(
                f"{folder} has no {METADATA} file. Either its save or its copy did not finish, or it is from an Orbax "
                "that kept the tree in a file called 'checkpoint': restore such a one with Orbax and save it again.",
                folder.file(METADATA).name,
            )
        with parsing(folder.file(METADATA).name, "the metadata of an Orbax checkpoint"):
            tree = self.tree = msgspec.convert(load_json(folder, METADATA), TreeMetadata)
            self.leaves = {leaf.path: leaf.value_metadata for leaf in tree.tree_metadata.values()}
        in_ocdbt = MANIFEST in folder.files if tree.use_ocdbt is None else tree.use_ocdbt
        has_arrays = any(not v.skip_deserialize and v.value_type != "string" for v in self.leaves.values())
        get = Ocdbt(folder).get if in_ocdbt and has_arrays else partial(file_in, folder)
        if complete := tree.store_array_data_equal_to_fill_value:
            self._store = Store(str(folder), get, "lost")
        else:
            self._store = Store(str(folder), get, "fill" if fill_missing_chunks or complete is False else "error")
        self._specs = read_specs(folder)
        self._strings = cache(partial(load_json, folder, STRINGS))

    def add_to(self, entries: Entries, prefix: EntryPath) -> None:
        # A partial save leaves an empty leaf behind where it later put a subtree.
        parents = {path[:depth] for path in self.leaves for depth in range(len(path))}
        for path, value in self.leaves.items():
            if path not in parents or not value.skip_deserialize:
                self._add_leaf(entries, (*prefix, *path), flat_name(path), value)
        for name, impl in read_random_keys(self._folder).items():
            entries.notes.random_keys[flat_name((*prefix, name))] = impl

    def _add_leaf(self, entries: Entries, path: EntryPath, array: str, value: LeafValue) -> None:
        kind = "None" if value.value_type == "NamedTuple" else value.value_type  # as Orbax restores an empty one
        if kind in EMPTY_VALUES:
            entries.add(path, EMPTY_VALUES[kind])
        elif value.skip_deserialize:
            error = UnsupportedError(
                f"{self._folder} keeps {array!r} in the 'checkpoint' file of early Orbax releases, which reshard does "
                "not read. Restore it with Orbax and save it again, or leave the entry out with --exclude."
            )
            entries.add(path, error)
        elif kind == "string":
            entries.add(path, partial(self._string, array))
        else:
            entries.add_tensor(path, partial(self._tensor, array))

    def _string(self, name: str) -> object:
        with parsing(self._folder.file(STRINGS).name, f"a file that holds the string {name!r}"):
            return reduce(getitem, string_keys(name), self._strings())

    def _tensor(self, array: str, name: str) -> Tensor:
        key = f"{array}/{V3_NODE if self.tree.use_zarr3 else V2_ARRAY}"
        file = f"{self._folder}/{key}"
        if (document := self._store.get(key)) is None:
            raise damaged(file, "is missing")
        metadata, spec = array_metadata(read_json(document), file), self._specs.get(array)
        if spec is not None and partition_spec(spec, metadata.shape) is None:
            spec = None
        return ZarrTensor(name, metadata, self._store, f"{array}/", spec)


def _step_metadata(folder: Folder) -> dict[str, Any]:
    """Refuses a save that did not finish."""
    with parsing(folder.file(STEP_METADATA).name, "the metadata of an Orbax step"):
        step = {**load_json(folder, STEP_METADATA)} if STEP_METADATA in folder.files else {}
    uncommitted = step.get("commit_timestamp_nsecs", 0) is None and COMMITTED not in folder.files
    if uncommitted or _UNFINISHED in folder.name or _UNFINISHED in folder.parent.name:
        raise DamagedError(f"{folder} is an Orbax save that did not finish. Wait for it, or use an earlier step.")
    return step


def _add_json_items(entries: Entries, folder: Folder, names: Collection[str]) -> list[str]:
    """Add those of some subfolders that are JSON items. Returns the others."""
    others = []
    for name in names:
        item = folder.folder(name)
        if file := next((file for file in _JSON_FILES if file in item.files), None):
            entries.add((name,), cache(partial(load_json, item, file)))
            entries.notes.json_items[name] = True
        else:
            others.append(name)
    return others


def _add_custom_metadata(entries: Entries, prefix: EntryPath, value: object) -> None:
    if value:
        entries.add((*prefix, CUSTOM_METADATA), lambda: value)
        entries.notes.json_items[flat_name((*prefix, CUSTOM_METADATA))] = True


def _read_tree(entries: Entries, source: Source, step: dict[str, Any]) -> None:
    folder = source.folder
    item = _TreeItem(folder, source.fill_missing_chunks)
    item.add_to(entries, ())
    arrays = {flat_name(path).partition("/")[0] for path in item.leaves}
    _add_json_items(entries, folder, [name for name in folder.folders if name not in arrays])
    _add_custom_metadata(entries, (), item.tree.custom_metadata or step.get(CUSTOM_METADATA))


def _read_step(entries: Entries, source: Source, step: dict[str, Any]) -> None:
    folder = source.folder
    names = [name for name in folder.folders if not name.startswith(".")]
    handlers = step["item_handlers"] if isinstance(step.get("item_handlers"), dict) else {}
    trees = {}
    for name in names:
        _step_metadata(inner := folder.folder(name))
        if _is_tree(inner) or _TREE_HANDLER.search(str(handlers.get(name))):
            trees[name] = _TreeItem(inner, source.fill_missing_chunks)
    others = [name for name in names if name not in trees]
    lost = [name for name in handlers if name not in names]
    if not trees:
        raise damaged(folder, f"lacks its item {some(lost)}" if lost else f"has no {METADATA} file, nor items with one")

    # A step's only tree keeps the names of the training state, unless another item has one of them.
    taken = {*others, *lost}
    prefixed = len(trees) > 1 or any(flat_name(path) in taken for item in trees.values() for path in item.leaves)
    for name, item in trees.items():
        item.add_to(entries, (name,) if prefixed else ())
        if item.tree.custom_metadata != step.get(CUSTOM_METADATA):
            _add_custom_metadata(entries, (name,), item.tree.custom_metadata)
    _add_custom_metadata(entries, (), step.get(CUSTOM_METADATA))
    for name in lost:
        entries.add((name,), damaged(f"{folder}/{name}", "is an item of this step, but is missing"))
    if unread := _add_json_items(entries, folder, others):
        warn(f"Left out {count(len(unread), 'item')} of {folder} that only Orbax can read: {some(unread, 40)}.")


def read(source: Source) -> Checkpoint:
    folder = source.folder
    entries = Entries("orbax", str(folder))
    (_read_tree if _is_tree(folder) else _read_step)(entries, source, _step_metadata(folder))
    assets = {file: asset for file, asset in find_assets(folder).items() if file not in (COMMITTED, STRINGS)}
    return replace(entries.checkpoint(), assets=assets)
