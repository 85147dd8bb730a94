"""Loading an optimizer: its state is built from what is stored, and handed to its ``load_state_dict``."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from reshard.checkpoint.objects import same_value
from reshard.checkpoint.paths import EntryPath, flat_name, flatten
from reshard.checkpoint.tensor import Tensor
from reshard.distributed.team import Team
from reshard.errors import ReshardError, warn
from reshard.interop.torch_values import torch_dtype
from reshard.text import brief, some
from reshard.training.live import owners
from reshard.training.live.composites import Assembly, has_parts, local_of
from reshard.training.live.optimizer_names import parameter_names, parameters_of, placed_beside
from reshard.training.live.param_groups import MEMBERS, own_copy
from reshard.training.live.state import State, assign, hand_to, is_zero_redundancy
from reshard.training.live.tensors import ORDINARY, is_placed
from reshard.training.live.values import stored_value
from reshard.training.loading.modules import ModuleLoad
from reshard.training.loading.new_tensors import Placer, shape_of, wrapped_like
from reshard.training.loading.optimizer_keys import former_names, paired_by_name
from reshard.training.loading.tree import CheckpointTree

# These say how a step is computed on this job's hardware, not what it computes.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def _numeric(settings: dict[str, Any]) -> set[str]:
    """The hyperparameters that tell algorithms apart. Flags come and go with versions and implementations."""
    return {key for key, value in settings.items() if type(value) in (int, float, tuple, list) and key not in MEMBERS}


def _loads_as_torch(optimizer: Optimizer) -> bool:
    """If not, its own code decides the dtypes, and so must see the stored ones."""
    hooks = (getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", None) for when in ("pre", "post"))
    return getattr(optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict and not any(hooks)


def _preserves_dtypes() -> bool:
    """Whether the job is within ``torch.optim.preserve_state_dtype_on_load``, which older torch lacks."""
    setting = getattr(sys.modules.get("torch.optim._utils"), "_preserve_state_dtype_on_load", None)
    return bool(setting and setting.get())


class OptimizerLoad:
    """A fresh optimizer needs no dummy step to have a state to load into."""

    def __init__(
        self,
        state: State,
        path: EntryPath,
        stored: CheckpointTree,
        placer: Placer,
        modules: Sequence[ModuleLoad],
        team: Team,
    ) -> None:
        self.optimizer, self._own = optimizer, own = state.optimizers[path]
        self._stored, self._name, self._placer = stored, flat_name(path), placer
        self._loads_as_torch = _loads_as_torch(optimizer)
        self._casts = self._loads_as_torch and not _preserves_dtypes()  # its state to the dtype of each parameter
        self._state_name, self._groups_name = flat_name((*path, "state")), flat_name((*path, "param_groups"))
        self.targets: dict[str, torch.Tensor] = {}  # to be filled, by stored name
        self.missing: list[str] = []
        self._narrowed: list[str] = []
        self._left: dict[int, tuple[str, torch.Tensor]] = {}  # state that other ranks should claim
        self._loaded: dict[str, Any] = self._own | {"state": {}, "param_groups": []}

        stored.used.add(self._state_name)  # an entry only if it was an empty dict
        groups = stored.tree(self._groups_name) if stored.has(f"{self._groups_name}.0") else []
        self._groups: list[dict[str, Any]] = list(groups.values()) if isinstance(groups, dict) else groups
        self._group_of = {str(key): group for group in self._groups for key in group.get("params", ())}
        self._keys = self._stored_keys(parameter_names(state, path), modules)
        self._of_others, self._watched = self._ownership(team)
        self._positions = {id(group): position for position, group in enumerate(self._groups)}
        origins = [self._load_group(position, group) for position, group in enumerate(own["param_groups"])]
        self.stored_groups = len(self._groups)
        is_same = not self._groups or origins == [[position] for position in range(self.stored_groups)]
        self.origins = None if is_same else origins  # for each group, the stored ones that its parameters were in
        for key in self._own["state"].keys() - self._keys.keys():  # state of no one parameter
            name = f"{self._state_name}.{key}"
            if stored.has(name):
                self._loaded["state"][key] = stored.tree(name, self._new_extra)
            elif not self._group_of:  # or else it had not been made yet
                self._loaded["state"][key] = own["state"][key]
        for key in (key for key in self._own if key not in ("state", "param_groups")):
            self._load_extra(key, flat_name((*path, key)))

    def _ownership(self, team: Team) -> tuple[set[int], bool]:
        """The numbers of the parameters whose state other ranks keep; and whether that may be so for any more."""
        optimizer, noted = self.optimizer, self._stored.notes.owners.get(self._name)
        if team.size == 1 and not is_zero_redundancy(optimizer):
            return set(), False
        numbers = [number for group in self._own["param_groups"] for number in group["params"]]
        parameters = parameters_of(optimizer)
        if is_zero_redundancy(optimizer):
            local = set(map(id, parameters_of(optimizer.optim)))  # type: ignore[attr-defined]
            return {n for n, parameter in zip(numbers, parameters, strict=True) if id(parameter) not in local}, False
        as_saved = noted and [self._keys[n] for n in numbers] == list(self._group_of)
        others = owners.of_others(noted if as_saved else None, optimizer, parameters, team)
        return {numbers[position] for position in others}, bool(noted) or not owners.is_builtin(optimizer)

    def adopt(self, unclaimed: set[str]) -> None:
        """Add the state that turns out to have no owner, and what belongs to no parameter."""
        stored = self._stored
        for number, (name, parameter) in self._left.items():
            if not unclaimed.isdisjoint(stored.below(name)):
                self._loaded["state"][number] = self._load_state(name, parameter, None)
        for name in stored.below(self._name) if self._group_of else ():
            if name in unclaimed and name not in stored.used and stored.can_give(name):
                place = stored.place(name, self._name)
                key = str(place[1]) if place[0] == "state" and len(place) > 1 else None
                of_parameter = key is not None and (len(stored.checkpoint.path(name)) == 1 or key in self._group_of)
                if not of_parameter and place[0] != "param_groups" and (key is not None or place[0] not in self._own):
                    assign(self._loaded, place, stored.tree(name, self._new_extra))

    def _new_extra(self, name: str, stored: Tensor) -> torch.Tensor:
        return self.targets.setdefault(name, self._placer.empty(name, stored))

    def _load_extra(self, key: str, name: str) -> None:
        """What a subclass has added to the state_dict."""
        own = {flat_name(path): value for path, value in flatten({name: self._own[key]}, torch.is_tensor)}

        def target(inner: str, stored: Tensor) -> Any:
            present = own.get(inner)
            if isinstance(present, torch.Tensor) and _can_hold(present, stored) and self._placer.claim(present):
                return self.targets.setdefault(inner, present)
            return self._new_extra(inner, stored)

        if self._stored.has(name):
            self._loaded[key] = self._stored.tree(name, target)
        elif not isinstance(self._own[key], dict) or self._own[key]:  # DCP stores nothing for an empty dict
            self.missing.append(name)

    def _stored_keys(self, names: dict[int, list[str]], modules: Sequence[ModuleLoad]) -> dict[int, str]:
        """What the checkpoint calls each parameter."""
        own = [group["params"] for group in self._own["param_groups"]]
        theirs = [group.get("params", []) for group in self._groups]
        if names and not any(type(key) is int for keys in theirs for key in keys):
            keys = {number: next(filter(self._is_known, tied), tied[0]) for number, tied in names.items()}
            return keys | former_names(keys, own, theirs, modules)
        if paired := paired_by_name(self._own["param_groups"], names, self._groups):
            return paired
        if theirs and list(map(len, own)) != list(map(len, theirs)):
            raise ReshardError(
                f"The optimizer {self._name!r} has groups of {list(map(len, own))} parameters, and the checkpoint's "
                f"has {list(map(len, theirs))}. Without parameter names on both sides they are paired by position: "
                "build the optimizer as it was built then."
            )
        return {n: str(key) for pair in zip(own, theirs or own, strict=True) for n, key in zip(*pair, strict=True)}

    def _is_known(self, key: str) -> bool:
        return key in self._group_of or self._stored.has(f"{self._state_name}.{key}")

    def _stored_group(self, position: int, key: str) -> dict[str, Any] | None:
        if self._group_of:
            return self._group_of.get(key)
        if self._groups:
            return self._groups[position] if len(self._groups) == len(self._own["param_groups"]) else None
        name = f"{self._groups_name}.{key}"  # where torch's flatten_optimizer_state_dict puts it
        return self._stored.tree(name) if self._stored.has(name) else None

    def _load_group(self, position: int, own: dict[str, Any]) -> list[int]:
        """Returns the positions of the stored groups that its parameters were in."""
        found: dict[int, tuple[str, dict[str, Any]]] = {}
        for number, parameter in zip(own["params"], self.optimizer.param_groups[position]["params"], strict=True):
            key = self._keys[number]
            name, group = f"{self._state_name}.{key}", self._stored_group(position, key)
            if group is not None:
                found.setdefault(id(group), (key, group))
            if number in self._of_others:
                self._left[number] = name, parameter
            elif self._stored.has(name):
                state = self._loaded["state"][number] = self._load_state(
                    name, parameter, self._own["state"].get(number)
                )
                if group and "step" in group and "step" not in own:  # fused optimizers count once for a whole group
                    state.setdefault("step", group["step"])
            elif group is None:  # a parameter that a group lists may well have had no step yet
                if parameter.requires_grad:
                    self.missing.append(name)
                if number in self._own["state"]:
                    self._loaded["state"][number] = self._own["state"][number]
        if own["params"] and not found:
            self.missing.append(f"{self._groups_name}.{position}")
        if not own["params"] and len(self._groups) == len(self._own["param_groups"]):
            found = {
                id(group): ("", group) for group in self._groups[position : position + 1] if not group.get("params")
            }
        settings = {key: own_copy(value, own.get(key)) for key, value in self._settings(list(found.values())).items()}
        defaults = getattr(self.optimizer, "defaults", {})  # a wrapper may have none
        ours, theirs = _numeric(defaults) - settings.keys(), _numeric(settings) - own.keys()
        if ours and (theirs := theirs - {"initial_lr", "step"}):
            raise ReshardError(
                f"The optimizer {self._name!r} is a {type(self.optimizer).__name__} with {some(sorted(ours))}, but "
                f"the checkpoint's has {some(sorted(theirs))}. Use the same kind, or leave it out of the state."
            )
        self._loaded["param_groups"].append(own | settings)
        return [self._positions[identity] for identity in found if identity in self._positions]

    def _settings(self, groups: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
        """The one set of hyperparameters that these stored groups have."""
        settings: dict[str, Any] = {}
        for key, group in groups:
            for option in group.keys() - {*MEMBERS, *_IMPLEMENTATION}:
                first = settings.setdefault(option, group[option])
                if first is not group[option] and not same_value(
                    stored_value(option, first), stored_value(option, group[option])
                ):
                    raise ReshardError(
                        f"The optimizer {self._name!r} has {groups[0][0]!r} and {key!r} in one group, but they were "
                        f"saved with {option} {brief(first)} and {brief(group[option])}. Group them as they were then."
                    )
        return settings

    def _load_state(self, prefix: str, parameter: torch.Tensor, present: Any) -> Any:
        def target(name: str, stored: Tensor) -> torch.Tensor:
            key = name.removeprefix(f"{prefix}.")
            tensor = present.get(key) if isinstance(present, dict) else None
            if not (isinstance(tensor, torch.Tensor) and self._can_reuse(tensor, stored, parameter)):
                tensor = self._new_tensor(name, key, stored, parameter)
            self.targets[name] = placed_beside(key, tensor, parameter)
            return tensor

        def assemble(assembly: Assembly) -> torch.Tensor:
            return self._placer.assembled(assembly, parameter)

        return self._stored.tree(prefix, target, assemble)

    def _can_reuse(self, tensor: torch.Tensor, stored: Tensor, parameter: torch.Tensor) -> bool:
        if not self._casts and tensor.dtype != torch_dtype(stored.dtype):
            return False
        return (_can_hold(tensor, stored) or is_placed(parameter)) and self._placer.claim(tensor)

    def _new_tensor(self, name: str, key: str, stored: Tensor, parameter: torch.Tensor) -> torch.Tensor:
        shape, dtype = shape_of(stored), torch_dtype(stored.dtype)
        if key == "step" and stored.dtype.is_castable:  # in bfloat16, 256 + 1 is 256
            dtype = torch.promote_types(dtype, torch.float32)
        if key == "step" or is_lazy(parameter):
            return torch.empty(shape, dtype=dtype, device="cpu")
        if not shape and (parameter.ndim or (key not in _ELEMENTWISE and dtype != parameter.dtype)):
            return torch.empty(shape, dtype=dtype, device="cpu")  # a counter or a rate, with a dtype of its own
        if self._casts and stored.dtype.is_castable and parameter.is_floating_point():
            if parameter.dtype.itemsize < dtype.itemsize:
                self._narrowed.append(name)
            dtype = parameter.dtype  # as torch would cast it, but without a second copy
        if is_placed(parameter) and tuple(parameter.global_shape) in (shape, stored.shape):  # type: ignore[attr-defined]
            return torch.zeros_like(parameter, dtype=dtype, requires_grad=False)  # nothing fills its padding
        if tuple(parameter.shape) in (shape, stored.shape):
            # Other trainers' moments are flat or whole for reasons of their own, and only a job's checkpoint has notes.
            is_moment = key in _ELEMENTWISE and (owners.is_builtin(self.optimizer) or not self._stored.notes.modules)
            if is_moment or not isinstance(parameter, DTensor) or not self._placer.was_plain(stored, parameter):
                return _empty_like(parameter, dtype)
        elif key in _ELEMENTWISE and self._loads_as_torch and owners.is_builtin(self.optimizer):
            raise ReshardError(
                f"{name!r} has the shape {list(shape)}, but its parameter has {list(parameter.shape)}. "
                "Build the model and the optimizer as they were built then."
            )
        if isinstance(parameter, DTensor):
            return self._placer.beside(name, stored, dtype, parameter, by_torch=owners.is_builtin(self.optimizer))
        return torch.empty(shape, dtype=dtype, device=parameter.device)

    def restore(self) -> None:
        optimizer, given = self.optimizer, self._loaded["state"]
        dtypes = {} if self._loads_as_torch else {n: _float_dtypes(state) for n, state in given.items()}
        hand_to(self._name, optimizer, self._loaded)
        states = getattr(getattr(optimizer, "optim", optimizer), "state", {})  # a wrapper may have none
        for number, parameter in zip(self._keys, parameters_of(optimizer), strict=False):
            taken = states.get(parameter) if number in given else None
            if not isinstance(taken, dict):
                continue
            if self._loads_as_torch:
                _uncast(taken, given[number])
                continue
            for key, dtype in _float_dtypes(taken).items():
                if dtype.itemsize < dtypes[number].get(key, dtype).itemsize:
                    self._narrowed.append(f"{self._state_name}.{self._keys[number]}.{key}")
        if self._watched:
            owners.watch(optimizer, parameters_of(optimizer))
        if self._narrowed:
            warn(
                f"The state of {self._name!r} was rounded to the dtype of its parameters: {some(self._narrowed, 2)}. "
                "To keep it exact, build the model in the dtype of that state."
            )


def _can_hold(tensor: torch.Tensor, stored: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided if type(tensor) in ORDINARY else not has_parts(tensor)
    return is_dense and tensor.shape == shape_of(stored)


def _empty_like(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dense, also beside a quantized parameter."""
    if not has_parts(parameter):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    local = torch.empty(local_of(parameter).shape, dtype=dtype, device=parameter.device)
    return wrapped_like(local, parameter) if isinstance(parameter, DTensor) else local


def _float_dtypes(state: Any) -> dict[str, torch.dtype]:
    values = state.items() if isinstance(state, dict) else ()
    return {key: value.dtype for key, value in values if isinstance(value, torch.Tensor) and value.is_floating_point()}


def _uncast(taken: dict[str, Any], given: dict[str, Any]) -> None:
    """torch casts all but ``step`` to the parameter's dtype, and so would round counters and float32 moments."""
    for key, ours in given.items():
        theirs = taken.get(key)
        if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
            continue
        if key != "step" and theirs.dtype != ours.dtype and not has_parts(ours):
            taken[key] = ours.to(theirs.device)
