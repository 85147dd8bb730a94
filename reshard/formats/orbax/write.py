"""Writing Orbax: one item, of plain zarr v3 arrays, which it restores onto any mesh."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import msgspec
import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint, Entry
from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.objects import TensorValue, same_value
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.shards import in_memory
from reshard.engine.sink import Sink, SlotTable
from reshard.errors import ReshardError
from reshard.formats.assets import asset_documents
from reshard.formats.base import WriteOptions, warn_of_dropped_objects
from reshard.formats.foreign_zarr.metadata import V3_NODE
from reshard.formats.native import arrays
from reshard.formats.orbax.ocdbt import MANIFEST
from reshard.formats.orbax.random_keys import ARRAY_METADATA, RANDOM_KEYS, random_key_documents
from reshard.formats.orbax.shardings import SHARDING, sharding_documents
from reshard.formats.orbax.tree import (
    COMMITTED,
    CUSTOM_METADATA,
    EMPTY_VALUES,
    JSON_ITEM,
    METADATA,
    STEP_METADATA,
    STRINGS,
    Leaf,
    TreeMetadata,
    string_keys,
)
from reshard.formats.pytorch.saved.entries import nested
from reshard.sharding.tiling import Grid
from reshard.transforms.views import pad

# Not "jax.Array": without a target, Orbax restores that only on the devices that it was saved from.
_ARRAY = "np.ndarray"
_RESERVED = (METADATA, STEP_METADATA, COMMITTED, STRINGS, SHARDING, MANIFEST, V3_NODE, ARRAY_METADATA)


class _Item:
    """The leaves of the tree, and the JSON values that lie beside it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint = _with_whole_items(checkpoint)
        self.value_types: dict[EntryPath, str] = {checkpoint.path(name): _ARRAY for name in checkpoint.tensors}
        self.tensors = dict(checkpoint.tensors)
        self.strings: dict[str, str] = {}
        self.json_items: dict[str, Any] = {}
        dropped = {}
        for name, load in checkpoint.objects.items():
            path, value = checkpoint.path(name), load()
            # Such an entry was never part of a training state's tree, and Orbax refuses a tree with more than it asks.
            if len(path) == 1 and isinstance(value, dict) and value and _is_json(value):
                self.json_items[name] = value
                continue
            leaves = dict(_leaves(path, value))
            if all(map(_value_type, leaves.values())):
                for leaf_path, leaf in leaves.items():
                    self._add(leaf_path, leaf)
            else:
                dropped[name] = load
        warn_of_dropped_objects(checkpoint.only(dropped), "orbax")
        self.custom_metadata = self.json_items.pop(CUSTOM_METADATA, None)
        self.random_keys = checkpoint.notes.random_keys | self.json_items.pop(RANDOM_KEYS, {})

    def _add(self, path: EntryPath, value: Any) -> None:
        name = flat_name(path)
        if name in self.tensors or name in self.strings or path in self.value_types:
            raise ReshardError(f"Two entries would both be called {name!r} in orbax. Rename one, or leave it out.")
        value_type = self.value_types[path] = _value_type(value)
        if value_type == "string":
            self.strings[name] = value
        elif value_type not in EMPTY_VALUES:
            array = np.asarray(value.array if isinstance(value, TensorValue) else value)
            self.tensors[name] = in_memory(array)


def _with_whole_items(checkpoint: Checkpoint) -> Checkpoint:
    """A torch file and DCP cut a JSON item into an entry for each of its values."""
    for item in (*checkpoint.notes.json_items, RANDOM_KEYS):
        paths = {
            name: path for name in checkpoint.objects if len(path := checkpoint.path(name)) > 1 and path[0] == item
        }
        if paths and item not in checkpoint.entries:
            value = nested({path[1:]: checkpoint.objects[name]() for name, path in paths.items()})
            if isinstance(value, dict) and _is_json(value):
                whole = Entry((item,), value.copy)
                checkpoint = replace(checkpoint, entries={**checkpoint.without(paths).entries, item: whole})
    return checkpoint


def _is_json(value: object) -> bool:
    try:
        return same_value(json.loads(json.dumps(value)), value)
    except (TypeError, ValueError):
        return False


def _leaves(path: EntryPath, value: object) -> Iterator[tuple[EntryPath, Any]]:
    if isinstance(value, list | tuple) and value:
        for position, inner in enumerate(value):
            yield from _leaves((*path, position), inner)
    elif isinstance(value, dict) and value and len({str(key) for key in value}) == len(value):
        for key, inner in value.items():
            yield from _leaves((*path, str(key)), inner)
    else:
        yield path, value


def _value_type(value: object) -> str:
    """Orbax's name for the type of a leaf; empty if it has none."""
    if value is None:
        return "None"
    if isinstance(value, dict | list | tuple):
        return "" if value else "Dict" if isinstance(value, dict) else type(value).__name__.title()
    if isinstance(value, str):
        return "string"
    if isinstance(value, int | float | np.generic | np.ndarray | TensorValue):
        dtype = np.asarray(value.array if isinstance(value, TensorValue) else value).dtype
        if dtype.isnative and dtype.name in DTYPES:
            return "scalar" if isinstance(value, int | float | np.generic) else _ARRAY
    return ""


def _tree_metadata(value_types: Mapping[EntryPath, str]) -> dict[str, Leaf]:
    children: dict[EntryPath, set[object]] = defaultdict(set)
    for path in value_types:
        for depth, key in enumerate(path):
            children[path[:depth]].add(key)
    for path in value_types.keys() & children.keys():
        raise ReshardError(
            f"{flat_name(path)!r} is an entry and also holds others, which orbax cannot store. Rename it."
        )

    # Orbax takes a list only if it has every position, and nothing else. Any other becomes a dict.
    lists = {parent for parent, keys in children.items() if keys == set(range(len(keys)))}
    leaves = {}
    for path, value_type in value_types.items():
        keys = tuple(key if path[:depth] in lists else str(key) for depth, key in enumerate(path))
        leaves[keys] = Leaf.at(keys, value_type)
    return {str(tuple(map(str, keys))): leaves[keys] for keys in sorted(leaves)}


def _check_names(folders: list[str], files: list[str]) -> None:
    """Orbax finds an array by its name, so an odd one cannot be escaped. A slash makes a subfolder, as Haiku's do."""
    own = {name.casefold(): name for name in (*_RESERVED, *files)}
    for name in folders:
        if (other := own.setdefault(name.casefold(), name)) is not name:
            raise ReshardError(f"In orbax, {name!r} would take the place of {other!r}. Change it with --rename.")
    for name in folders:
        parts = name.split("/")
        inside_another = any("/".join(parts[:depth]).casefold() in own for depth in range(1, len(parts)))
        odd = any(re.search(r"^\.{0,2}$|\\|\.__lock$", part) or len(part.encode()) > 255 for part in parts)
        if not name.isprintable() or odd or inside_another:
            raise ReshardError(
                f"orbax keeps each entry in a folder of its name, and {name!r} makes none. Use --rename."
            )


def _strings_document(strings: Mapping[str, str]) -> bytes:
    root: dict[str, Any] = {}
    for name, text in strings.items():
        *outer, last = string_keys(name)
        node = root
        for key in outer:
            node = node.setdefault(key, {})
        node[last] = text
    return json.dumps(root).encode()


def write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    """Orbax knows no ties, so each tied name gets the values."""
    item = _Item(checkpoint)
    _check_names([*item.tensors, *item.strings, *item.json_items], list(checkpoint.assets))
    tree = TreeMetadata(
        _tree_metadata(item.value_types),
        use_ocdbt=False,
        use_zarr3=True,
        store_array_data_equal_to_fill_value=True,
        custom_metadata=item.custom_metadata,
    )

    slots, sizes, chunk_shapes = SlotTable(), dict[str, int](), {}
    for name, tensor in item.tensors.items():
        if tensor.dtype.is_packed:
            raise ReshardError(f"Orbax cannot hold the {tensor.dtype} tensor {name!r}. Leave it out, or use zarr.")
        chunk_shape = chunk_shapes[name] = arrays.nearest_chunk_shape(tensor.shape, tensor.spec.tiling(tensor.shape))
        padded = pad(tensor, arrays.padded_shape(tensor.shape, chunk_shape))
        grid = Grid.regular(padded.shape, chunk_shape)
        keys = [arrays.chunk_key(name, grid.position(number), "/") for number in range(len(grid))]
        slots.add_files(name, padded, grid, keys)
        sizes |= dict.fromkeys(keys, prod(chunk_shape) * tensor.dtype.itemsize)

    def documents() -> Iterator[tuple[str, bytes]]:
        for name, tensor in item.tensors.items():
            yield f"{name}/{V3_NODE}", arrays.array_document(tensor.shape, chunk_shapes[name], tensor.dtype, {}, "/")
        for name, value in item.json_items.items():
            yield f"{name}/{JSON_ITEM}", json.dumps(value).encode()
        if item.strings:
            yield STRINGS, _strings_document(item.strings)
        yield from sharding_documents(item.tensors)
        yield from random_key_documents(item.random_keys, chunk_shapes)
        yield from asset_documents(checkpoint)
        yield METADATA, json.dumps(msgspec.to_builtins(tree)).encode()
        yield COMMITTED, b"Checkpoint commit was successful\n"  # in an object store, Orbax looks for this file

    return Sink(slots, sizes, documents=documents)
