"""Modules that have a say in their loading. They get copies of what is stored, and what else lies under their names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from reshard.checkpoint.paths import flat_name, joined_name, outer_names
from reshard.models.names import EXTRA_STATE
from reshard.training.live.state import LiveModule, has_user_hooks
from reshard.training.live.tensors import Describer
from reshard.training.loading.tree import CheckpointTree


class ModuleLoad:
    def __init__(self, module: LiveModule, stored: CheckpointTree, describer: Describer) -> None:
        self.module, self._stored, self._describer = module, stored, describer
        self._hooked: list[str] = []  # the inner modules that may change what they are given, by torch's names
        self._lenient: list[str] = []  # those that may only forgive what is missing
        usual = nn.Module._load_from_state_dict
        for name, inner in module.inner.items():
            before, after = inner._load_state_dict_pre_hooks, inner._load_state_dict_post_hooks
            if type(inner)._load_from_state_dict is not usual or (before and has_user_hooks(before)):
                self._hooked.append(name)
            elif after and has_user_hooks(after):
                self._lenient.append(name)
        if getattr(module.module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
            self._hooked.append("")
        self._scopes = {module.plain_module(name): name for name in self._hooked}
        self.copied = self._names_below(self._hooked)  # the entries that are handed over, and not filled in place
        self.deciding = self.copied | self._names_below(self._lenient)  # the module says if these are missing
        self.absent: set[str] = set()  # the keys of those that are not stored
        self._offered: dict[str, list[str]] = {}  # the stored names behind each key
        self.missing: list[str] = []  # once it has loaded: the absent entries that it has not forgiven
        self.taken: list[str] = []  # and the offered ones that it has used

    def _names_below(self, modules: list[str]) -> set[str]:
        scopes = set(map(self.module.plain_module, modules))
        keys = (key for key in self.module.state if not scopes.isdisjoint(outer_names(key))) if scopes else ()
        return {flat_name((*self.module.path, key)) for key in keys}

    def may_rename(self, old: str, new: str) -> bool:
        """Whether both keys lie in one module with a hook."""
        return any(outer in self._scopes and outer in outer_names(new) for outer in outer_names(old))

    def leave_out(self, key: str) -> None:
        self.absent.add(key)

    def offer(self, prefix: str, unclaimed: set[str], read: Callable[[str], Any]) -> None:
        """Add the entries below the stored name ``prefix`` that no rank has a place for, such as former names."""
        stored = self._stored
        for name in stored.below(prefix) if self._scopes else ():
            if name not in unclaimed or name in stored.used:
                continue
            key = "".join(name.removeprefix(f"{prefix}." if prefix else "").partition(EXTRA_STATE)[:2])
            beside = not prefix and len(stored.checkpoint.path(name)) > 1 and not key.endswith(EXTRA_STATE)
            scoped = any(outer in self._scopes for outer in outer_names(key))
            if scoped and not beside and key not in self.module.state and stored.can_give(name):
                self._offered.setdefault(key, []).append(name)
        for key, names in self._offered.items():
            scope = next(outer for outer in outer_names(key) if outer in self._scopes)
            self.module.add(key, read(joined_name(prefix, key)), scope, self._scopes[scope])
            stored.used.difference_update(names)

    @contextmanager
    def watching(self, prefix: str) -> Iterator[None]:
        """Around the module's ``restore``."""
        module = self.module
        for key in self.absent:
            del module.state[key]
        self._set_versions(prefix)
        self.missing = [] if self._offered else list(self.absent)  # if its load_state_dict never calls torch's
        self.taken = [name for names in self._offered.values() for name in names]
        with ExitStack() as hooks:
            if self.absent or self._offered:
                hooks.enter_context(module.module.register_load_state_dict_post_hook(self._note_keys))  # type: ignore[no-untyped-call]
            for inner in set(module.inner.values()) if self._hooked else ():
                if any(
                    isinstance(tensor, DTensor) for tensor in (*inner._parameters.values(), *inner._buffers.values())
                ):
                    hooks.enter_context(inner._register_load_state_dict_pre_hook(partial(self._shard, inner)))
            yield
        self.missing = [flat_name((*module.path, key)) for key in self.missing]

    def _set_versions(self, prefix: str) -> None:
        """Without stored versions, a module whose keys all fit takes itself for current, and any other for old."""
        module, notes = self.module, self._stored.notes
        changed = {outer for key in self.absent for outer in outer_names(key)}
        for name in module.inner if self._hooked else ():
            plain = module.plain_module(name)
            if (metadata := notes.module_metadata(joined_name(prefix, plain))) is not None:
                metadata.pop("assign_to_params_buffers", None)  # which an earlier load_state_dict leaves behind
                module.metadata[name] = metadata
            elif plain in changed:
                module.metadata[name] = {}

    def _note_keys(self, _: nn.Module, keys: Any) -> None:
        """Runs after the module's own hooks. What it takes off the lists, ``load`` reports itself."""
        plain: Callable[[str], str] = self.module.plain
        self.missing = [key for key in map(plain, keys.missing_keys) if key in self.absent]
        keys.missing_keys[:] = [key for key in keys.missing_keys if plain(key) not in self.absent]
        spare = set(map(plain, keys.unexpected_keys))
        renamed = not spare <= self._offered.keys()  # so it is not known which were taken
        self.taken = [n for key, names in self._offered.items() if key not in spare and not renamed for n in names]
        keys.unexpected_keys.clear()

    def _shard(self, inner: nn.Module, given: dict[str, Any], prefix: str, *_: object) -> None:
        """A hook has worked on a whole tensor, and torch copies only a DTensor into a DTensor."""
        for key, own in (*inner._parameters.items(), *inner._buffers.items()):
            whole = given.get(prefix + key)
            if isinstance(own, DTensor) and type(whole) is torch.Tensor and whole.shape == own.shape:
                given[prefix + key] = share = torch.empty_like(own, requires_grad=False)
                for box, out in self._describer.describe(prefix + key, share).parts().items():
                    out.copy_(whole[box.slices])
