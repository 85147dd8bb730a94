"""Between the nested value of a torch.save file and the flat entries of a checkpoint."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import msgspec

from reshard.checkpoint.checkpoint import Checkpoint, Entry
from reshard.checkpoint.notes import CONTAINERS, Notes
from reshard.checkpoint.objects import MAX_NESTING
from reshard.checkpoint.paths import EntryPath, IntKey, flat_name, flatten, joined_name
from reshard.errors import InvalidError, ReshardError, parsing, warn
from reshard.formats.pytorch.pickles.inert import Inert
from reshard.formats.pytorch.saved.tensors import is_tensor, lazy_tensor, wrapper_subclass
from reshard.formats.pytorch.saved.values import entry_value, is_tree
from reshard.formats.unsupported import unsupported

MAX_NAME_LENGTH = 4096
_MAX_MODULES = 1 << 19
_METADATA, _NOTES = "_metadata", "_reshard"  # attributes of an OrderedDict
_DISTRIBUTED = ("DTensor", "ShardedTensor")


class OneRankError(ReshardError):
    def __init__(self, file: str, name: str) -> None:
        super().__init__(
            f"{file} holds only one rank's shard of tensor {name!r}. Give a folder with the files of all ranks, "
            "named like rank_0.pt or model_world_size_8_rank_0.pt."
        )


def is_distributed(node: object) -> bool:
    """Whether ``node`` stands for one rank's part of a tensor."""
    wrapper = wrapper_subclass(node)
    return wrapper is not None and wrapper[0] in _DISTRIBUTED


def entry_nodes(
    root: Any, file: str, typed: list[tuple[EntryPath, Any]] | None = None
) -> Iterator[tuple[EntryPath, Any]]:
    """The entries of a saved value. One that is no container is a single entry, ``tensor`` or ``value``."""
    if isinstance(root, Inert) and root.dict_items:  # a dict of the trainer's own class
        root = dict(root.dict_items)
    elif _is_module(root):
        warn(f"{file} holds a whole {root.name}. Reading its parameters and buffers, under their state_dict names.")
        root = _module_state(root)
    elif type(root) is tuple:
        root = list(root)
    elif not isinstance(root, Mapping | list):
        root = {"tensor" if _is_any_tensor(root) else "value": root}
    if not is_tree(root):
        raise ReshardError(
            f"{file} has a list or dict that holds itself, is nested more than {MAX_NESTING} deep, or is repeated "
            "beyond reason. No trainer saves that: use another copy."
        )
    if isinstance(root, Mapping) and not all(type(key) in (str, int) for key in root):
        raise ReshardError(f"{file} has keys that are neither text nor integers. Save it again with text as its keys.")
    for path, node in flatten(root, _is_any_tensor, typed):
        if len(flat_name(path).encode()) > MAX_NAME_LENGTH:
            raise ReshardError(
                f"{file} has an entry whose name, {flat_name(path)[:40]!r}..., is past the limit of {MAX_NAME_LENGTH} "
                "bytes. Save it again with shorter keys."
            )
        yield path, node


def _is_module(node: object) -> bool:
    return isinstance(node, Inert) and isinstance(node.state, dict) and {"_parameters", "_modules"} <= node.state.keys()


def _module_state(root: Inert) -> dict[str, Any]:
    """What ``state_dict`` gives for a module that has no hooks of its own."""
    state: dict[str, Any] = {}
    pending = [("", root)]
    for _ in range(_MAX_MODULES):
        prefix, module = pending.pop()
        own = {**module.state["_parameters"], **module.state["_buffers"]}
        transient = module.state.get("_non_persistent_buffers_set", ())
        state |= {prefix + name: node for name, node in own.items() if node is not None and name not in transient}
        children = reversed(module.state["_modules"].items())
        pending += [(f"{prefix}{name}.", child) for name, child in children if child is not None]
        if not pending:
            return state
        if len(pending[-1][0]) > MAX_NAME_LENGTH or len(state) + len(pending) > _MAX_MODULES:
            break
    raise ValueError("a module holds itself, or more modules than any model")


def _is_any_tensor(node: object) -> bool:
    return is_tensor(node) or is_distributed(node)


def as_checkpoint(root: Any, format: str, file: str) -> Checkpoint:
    """All the entries of a saved value. Refuses one that holds only a rank's shards."""
    entries, typed = {}, list[tuple[EntryPath, Any]]()
    with parsing(file, "a torch.save file"):
        for path, node in entry_nodes(root, file, typed):
            name = flat_name(path)
            if is_distributed(node):
                raise OneRankError(file, name)
            try:
                entries[name] = Entry(path, lazy_tensor(node, name) or cache(partial(entry_value, node, file)))
            except InvalidError as error:
                entries[name] = Entry(path, unsupported(name, error, file))
        return Checkpoint(format, file, entries, stored_notes=_read_notes(typed))


def _read_notes(typed: list[tuple[EntryPath, Any]]) -> Notes:
    notes = Notes()
    for path, container in typed:
        attributes = state if isinstance(state := getattr(container, "state", None), dict) else {}
        if not path and _NOTES in attributes:
            notes = msgspec.json.decode(attributes[_NOTES], type=Notes)
        else:
            metadata = attributes.get(_METADATA)
            notes.add_container(flat_name(path), container, metadata if is_tree(metadata) else None)
    return notes


def with_notes(root: Any, notes: Notes) -> Any:
    """Containers get their types, and state dicts their ``_metadata``. The rest goes where torch does not look."""
    root = _typed(root, "", notes) if notes else root
    if msgspec.structs.replace(notes, modules={}, containers={}) and isinstance(root, dict):
        attributes, root = getattr(root, "state", {}), OrderedDict(root)
        root.state = attributes | {_NOTES: msgspec.json.encode(notes).decode()}
    return root


def _typed(node: Any, name: str, notes: Notes) -> Any:
    if type(node) is list:
        return [_typed(item, joined_name(name, str(n)), notes) for n, item in enumerate(node)]
    if type(node) is not dict:
        return node
    items = {key: _typed(item, joined_name(name, str(key)), notes) for key, item in node.items()}
    if name not in notes.modules:
        return CONTAINERS.get(notes.containers.get(name, ""), dict)(items)
    keys = [str(key).split(".") for key in items]
    modules = dict.fromkeys(".".join(key[:depth]) for key in keys for depth in range(len(key)))
    state_dict: Any = OrderedDict(items)
    state_dict.state = {_METADATA: OrderedDict((m, notes.module_metadata(joined_name(name, m))) for m in modules)}
    return state_dict


def nested(entries: Mapping[EntryPath, object]) -> Any:
    """The nested value that has these entries. A list that has lost positions becomes a dict of the others."""
    root: dict[Any, Any] = _Branch()
    for path, value in entries.items():
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch())
            if not isinstance(branch, _Branch):
                break
        if not isinstance(branch, _Branch) or path[-1] in branch:
            raise ReshardError(f"The entry {flat_name(path)!r} would lie inside another, or hold one. Rename it.")
        branch[path[-1]] = value
    return _finished(root)


class _Branch(dict[Any, Any]):
    """A container under construction, as opposed to an entry whose value is a dict."""


def _finished(node: object) -> object:
    if not isinstance(node, _Branch):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_finished(node[position]) for position in range(len(node))]
    return {key.key if isinstance(key, IntKey) else key: _finished(value) for key, value in node.items()}
