"""A job's state, opened into named entries: modules, optimizers and all else with a ``state_dict``."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from reshard.checkpoint.paths import EntryPath, IntKey, flat_name, flatten, joined_name
from reshard.distributed.team import explain
from reshard.errors import InvalidError, ReshardError
from reshard.models.names import EXTRA_STATE
from reshard.models.wrappers import WRAPPERS
from reshard.training.live.tensors import is_placed
from reshard.training.per_rank import PerRank

_PARALLEL = (DistributedDataParallel, DataParallel)


class StateEntry(NamedTuple):
    path: EntryPath
    value: Any
    root: Any  # a container around it
    place: EntryPath  # the keys that lead from the root to the value

    def assign(self, value: object) -> None:
        assign(self.root, self.place, value)


def assign(root: Any, place: EntryPath, value: object) -> None:
    """Set a value in nested containers, making those that are not there yet."""
    for key, following in zip(place, (*place[1:], None), strict=True):
        index = key.key if isinstance(key, IntKey) else key
        if isinstance(root, list) and isinstance(index, int):
            root.extend([None] * (index + 1 - len(root)))
        if following is None:
            root[index] = value
        elif (root[index] if isinstance(root, list) else root.get(index)) is None:  # type: ignore[index]
            root[index] = [] if isinstance(following, int) else {}
        root = root[index]


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def is_of_transformers(module: nn.Module) -> bool:
    """Before its version 5, transformers had the same names on disk and in memory, and so counts as plain torch."""
    return "transformers.core_model_loading" in sys.modules and hasattr(type(module), "base_model_prefix")


def _has_own_name(value: object) -> bool:
    return isinstance(value, torch.Tensor | PerRank) or is_stateful(value)


def has_user_hooks(hooks: Mapping[int, Any]) -> bool:
    """Those of FSDP and activation checkpointing only reshard, and put back the names of wrappers."""
    for hook in hooks.values():
        if not (getattr(getattr(hook, "hook", hook), "__module__", None) or "").startswith("torch.distributed."):
            return True
    return False


def _state_dict(module: nn.Module, inner: Iterable[nn.Module]) -> dict[str, Any]:
    """Detaching a DTensor is slow. But the user's code expects it, and may not take the keyword."""
    hooked = any(has_user_hooks(each._state_dict_hooks) for each in inner if each._state_dict_hooks)
    if hooked and not any(map(is_placed, module.parameters())):  # detaching would lose the fields that place one
        return module.state_dict()
    return module.state_dict(keep_vars=True) if type(module).state_dict is nn.Module.state_dict else module.state_dict()


class LiveModule:
    """A module under the names that it would have without DDP, torch.compile and activation checkpointing."""

    def __init__(self, path: EntryPath, module: nn.Module) -> None:
        self.path, self.module = path, module
        self.inner = dict(module.named_modules(remove_duplicate=False))
        state = _state_dict(module, self.inner.values())
        self.metadata: dict[str, Any] = dict(getattr(state, "_metadata", {}))  # for each inner module, its version
        self._wrappers = {name: inner for name, inner in self.inner.items() if isinstance(inner, _PARALLEL)}
        self._parallel = sorted((_unwrapped(f"{name}.module.".lstrip(".")) for name in self._wrappers), reverse=True)
        self._keys = {self.plain(key): key for key in state}
        self.state = {name: state[key] for name, key in self._keys.items()}

    def plain(self, key: str) -> str:
        key = _unwrapped(key)
        for prefix in self._parallel:
            if key.startswith(prefix):
                key = prefix.removesuffix("module.") + key.removeprefix(prefix)
        return key

    def plain_module(self, name: str) -> str:
        return self.plain(f"{name}.").removesuffix(".")

    def add(self, key: str, value: object, plain_module: str, module: str) -> None:
        """Give an inner module something that it has no key for. Activation checkpointing adds its name by itself."""
        outer = ".".join(part for part in module.split(".") if part not in WRAPPERS or part == "_orig_mod")
        self._keys[key] = joined_name(outer, key.removeprefix(plain_module).removeprefix("."))
        self.state[key] = value

    def extra_keys(self) -> list[str]:
        """Those of extra state, and of whatever else is no tensor."""
        return [
            key for key, value in self.state.items() if not isinstance(value, torch.Tensor) or key.endswith(EXTRA_STATE)
        ]

    def name(self, key: str) -> str:
        return flat_name((*self.path, self.plain(key)))

    @property
    def unwrapped(self) -> nn.Module:
        module = self.module
        while isinstance(module, _PARALLEL) or "_orig_mod" in module._modules:
            module = next(module.children())
        return module

    @property
    def prefix(self) -> str:
        """That of its entries' names."""
        return f"{flat_name(self.path)}." if self.path else ""

    @property
    def is_fsdp1(self) -> bool:
        return any("_fsdp_wrapped_module" in inner._modules for inner in self.inner.values())

    def parameter_names(self) -> dict[int, list[str]]:
        """By the parameter's identity. A tied one has several."""
        names: dict[int, list[str]] = {}
        for key, parameter in self.module.named_parameters(remove_duplicate=False):
            names.setdefault(id(parameter), []).append(self.plain(key))
        return names

    def broadcast_buffers(self) -> Iterator[str]:
        """The buffers that DDP overwrites with its first rank's at each step, such as a batch norm's statistics."""
        for prefix, inner in self._wrappers.items():
            if isinstance(inner, DistributedDataParallel) and inner.broadcast_buffers:
                for key, _ in inner.module.named_buffers(remove_duplicate=False):
                    if key not in inner.parameters_to_ignore:
                        yield self.name(f"{prefix}.module.{key}".lstrip("."))

    def restore(self) -> None:
        """The tensors are filled by now, but hooks and extra state need the call."""
        state: Any = OrderedDict((self._keys[name], value) for name, value in self.state.items())
        state._metadata = self.metadata
        _restore(self.path, self.module, {"": state})


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS) if "_mod" in key else key


class State:
    """``entries`` lacks the optimizers, whose names depend on all modules, and whose state may not exist yet."""

    def __init__(self, state: object) -> None:
        self.entries: dict[str, StateEntry] = {}
        self.modules: list[LiveModule] = []
        self.optimizers: dict[EntryPath, tuple[torch.optim.Optimizer, dict[str, Any]]] = {}
        self.statefuls: dict[EntryPath, dict[str, Any]] = {}  # each one's state in a holder, under the key ""
        self.objects: dict[EntryPath, Any] = {}  # the owners of those
        self.typed: dict[str, Any] = {}  # the containers that are no plain dicts
        # These hand each object its state. Inner ones come first, and those in a module's extra state count as modules.
        self.module_restores: list[Callable[[], object]] = []
        self.object_restores: list[Callable[[], object]] = []
        if is_stateful(state) and not isinstance(state, Mapping):
            self._open((), state)
        elif isinstance(state, Mapping):
            self.add((), state)
        else:
            raise InvalidError(f'The state must be a dict such as {{"model": model}}, not a {type(state).__name__}.')

    def add(self, path: EntryPath, root: Mapping[Any, Any], *, is_holder: bool = False) -> None:
        """Add the entries of ``root`` under ``path``. A holder has one key, which is not part of their names."""
        typed, skipped = list[tuple[EntryPath, Any]](), int(is_holder)
        for place, value in flatten(root, _has_own_name, typed):
            inner = (*path, *place[skipped:])
            if not isinstance(value, torch.Tensor) and is_stateful(value):
                self._open(inner, value)
            elif inner:
                entry = StateEntry(inner, value, root, place)
                if (other := self.entries.setdefault(flat_name(inner), entry)) is not entry:
                    raise ReshardError(f"The entries {list(other.path)} and {list(inner)} share a name. Rename one.")
        self.typed |= {flat_name((*path, *place[skipped:])): container for place, container in typed}

    def _open(self, path: EntryPath, stateful: Any) -> None:
        if isinstance(stateful, nn.Module):
            module = LiveModule(path, stateful)
            self.modules.append(module)
            earlier = len(self.object_restores)
            self.add(path, module.state)
            self.module_restores += (*self.object_restores[earlier:], module.restore)
            del self.object_restores[earlier:]
            return
        state = _local_state(stateful) if is_zero_redundancy(stateful) else stateful.state_dict()
        if isinstance(stateful, torch.optim.Optimizer) and _is_by_position(state):
            self.optimizers[path] = stateful, state
            return
        holder = self.statefuls[path] = {"": state}
        self.objects[path] = stateful
        self.add(path, holder, is_holder=True)
        self.object_restores.append(partial(_restore, path, stateful, holder))


def _restore(path: EntryPath, stateful: Any, holder: dict[str, Any]) -> None:
    hand_to(flat_name(path), stateful, holder[""])


def hand_to(name: str, stateful: Any, state: object) -> None:
    try:
        stateful.load_state_dict(state)
    except Exception as error:
        raise ReshardError(
            f"The {type(stateful).__name__} {name or 'state'!r} refuses what is stored for it ({explain(error)}). "
            "Other entries are loaded by now. Build it as it was built then, or leave it out of the state."
        ) from error


def is_zero_redundancy(value: object) -> bool:
    module = sys.modules.get("torch.distributed.optim")  # which is slow to import
    return module is not None and isinstance(value, module.ZeroRedundancyOptimizer)


def _local_state(zero: Any) -> dict[str, Any]:
    """This rank's share of a ZeroRedundancyOptimizer, whose own ``state_dict`` needs all of it on one rank."""
    zero._check_overlap_initialized()
    exposed, zero.state = zero.state, zero.optim.state
    try:
        return torch.optim.Optimizer.state_dict(zero)
    finally:
        zero.state = exposed


def _is_by_position(state: Any) -> bool:
    """Whether this is torch's own form of an optimizer's state. Some wrappers of optimizers have theirs."""
    if not isinstance(state, dict) or not isinstance(state.get("state"), dict) or "param_groups" not in state:
        return False
    return all(type(number) is int for group in state["param_groups"] for number in group["params"])
