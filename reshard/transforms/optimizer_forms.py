"""The forms in which trainers keep Adam's state.

::

    Megatron     optimizer.state.exp_avg.NAME    groups with the step, which list no parameters; master weights
    torch        optimizer.state.NAME.exp_avg    optimizer.param_groups.0.lr; a step for each parameter
    torchtitan   optimizer.state.NAME.exp_avg    optimizer.param_groups.NAME.lr
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint, Entry
from reshard.checkpoint.objects import TensorValue
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.roles import KIND_FIRST_PREFIXES, OptimizerState
from reshard.checkpoint.shards import in_memory
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.errors import ReshardError, parsing, warn
from reshard.text import some
from reshard.transforms.moves import WITHOUT_OPTIMIZER

MOMENTS = ("exp_avg", "exp_avg_sq")
MEGATRON_MASTERS = ("param", "fp32_param")  # Megatron-Core keeps the masters among the optimizer's state
_MEGATRONS = re.compile(r"optimizer\.(\d+\.)?(optimizer\.|param_groups\.|param_state|state\.common_step$|state$)")
_ADAM = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
# DCP's loader fails unless it finds each key that torch's AdamW has.
_ADAMW_DEFAULTS = dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False) | {
    "foreach": None,
    "fused": None,
    "decoupled_weight_decay": True,
}
_SAMPLE = 256

Group = dict[str, Any]


def megatron_states(checkpoint: Checkpoint) -> dict[str, OptimizerState]:
    names = [name for name in checkpoint.entries if name.startswith(KIND_FIRST_PREFIXES)]  # roles are slow to work out
    return {name: checkpoint.roles.states[name] for name in names}


def in_torch_form(
    checkpoint: Checkpoint, args: Mapping[str, Any], *, path: EntryPath = ("optimizer",), one_group: bool = False
) -> Checkpoint:
    """Megatron's optimizer as torch's ``get_state_dict`` gives it under ``path``. The masters become the weights."""
    if not (states := megatron_states(checkpoint)):
        return checkpoint
    entries: dict[EntryPath, Entry] = {}
    masters: dict[Tensor, Tensor] = {}
    dims: dict[str, int] = {}
    for name, state in states.items():
        tensor = checkpoint.tensors.get(name)
        if state.kind not in (*MOMENTS, *MEGATRON_MASTERS) or tensor is None or not tensor.dtype.is_castable:
            raise ReshardError(f"{name!r} is no moment or master weight of Adam in floats. {WITHOUT_OPTIMIZER}")
        if state.kind in MOMENTS:
            entries[*path, "state", state.stem, state.kind] = Entry((), tensor, checkpoint.origin(name))
            dims[state.stem] = len(tensor.shape)
        elif state.parameter:
            _check_master(name, tensor, checkpoint.tensors[state.parameter])
            masters[checkpoint.tensors[state.parameter]] = tensor

    for stem, kind in product(dims, MOMENTS):
        if (*path, "state", stem, kind) not in entries:
            raise ReshardError(f"Megatron's optimizer lacks the {kind} of {stem!r}. {WITHOUT_OPTIMIZER}")

    settings = {name: read for name, read in checkpoint.objects.items() if _MEGATRONS.match(name)}
    with parsing(checkpoint.location, "a checkpoint whose optimizer settings make sense"):
        step = _step(settings)
        groups = _torch_groups(_megatron_groups(checkpoint), dims, args, one_group=one_group)
    for stem in dims:
        entries[*path, "state", stem, "step"] = Entry((), in_memory(np.array([step], np.float32).reshape(())))
    for number, group in enumerate(groups):
        entries |= {(*path, "param_groups", number, key): Entry((), partial(copy, group[key])) for key in group}
    rest = checkpoint.without(states.keys() | settings.keys()).map_tensors(lambda _, t: masters.get(t, t))
    return replace(rest, entries={**rest.entries, **{flat_name(p): e._replace(path=p) for p, e in entries.items()}})


def _check_master(name: str, master: Tensor, weight: Tensor) -> None:
    """Megatron-Core 0.16 can save a tied embedding's state from the wrong place, so that one's values are sampled."""
    fits = master.shape == weight.shape
    if fits and "embed" in name:
        sample = next(master.box.bands(_SAMPLE), master.box)
        exact, rounded = (read_array(name, tensor, sample).astype(np.float32) for tensor in (master, weight))
        fits = np.allclose(rounded, exact, rtol=2**-7, atol=1e-7)
    if not fits:
        raise ReshardError(
            f"{name!r} does not round to the model's weight, so it is not its master. {WITHOUT_OPTIMIZER}"
        )


def _step(settings: Mapping[str, Callable[[], object]]) -> float:
    found: list[Any] = [read() for name, read in settings.items() if name.endswith((".step", ".common_step"))]
    steps = {float(step.array.item() if isinstance(step, TensorValue) else step) for step in found}
    if len(steps) != 1:
        problem = f"the steps {some(sorted(steps))}" if steps else "no step count"
        raise ReshardError(f"Megatron's optimizer has {problem}, and Adam's moments need one. {WITHOUT_OPTIMIZER}")
    return steps.pop()


def _groups(checkpoint: Checkpoint) -> dict[tuple[str, int], dict[str, str]]:
    """For each optimizer and number of a group, the entry of each setting."""
    groups: dict[tuple[str, int], dict[str, str]] = {}
    for name, setting in checkpoint.roles.group_settings.items():
        groups.setdefault((setting.optimizer, setting.group), {})[setting.key] = name
    return groups


def _megatron_groups(checkpoint: Checkpoint) -> list[Group]:
    """Those with the run's own learning rate come first."""
    groups = [
        {key: checkpoint.objects[name]() for key, name in names.items() if name in checkpoint.objects}
        for (optimizer, _), names in _groups(checkpoint).items()
        if optimizer.startswith("optimizer.")
    ]
    if not groups:
        raise ReshardError(
            "Megatron's optimizer lacks its param_groups. Include them, or leave the optimizer out with --exclude."
        )
    return sorted(groups, key=lambda group: bool(group.get("is_decoupled_lr")) or not group.get("default_config", True))


def _torch_groups(
    groups: list[Group], dims: Mapping[str, int], args: Mapping[str, Any], *, one_group: bool
) -> list[Group]:
    """Megatron's groups list no parameters. By its rule, those without weight decay hold the biases and the norms."""

    def decays(name: str) -> bool:
        if args.get("apply_wd_to_qk_layernorm") and re.search(r"\.[qk]_(layer)?norm\.", name):
            return True
        return dims[name] > 1 and not name.endswith("bias")

    def settings(decaying: bool) -> Group:
        fitting = [group for group in groups if bool(group.get("wd_mult", 1)) == decaying] or groups
        first, *others = ({key: group[key] for key in _ADAM if key in group} for group in fitting)
        if differing := {key for other in others for key in first if other.get(key) != first[key]}:
            warn(
                f"Megatron's groups differ in {some(sorted(differing))}, and do not say which parameters they hold. "
                f"All get {some(f'{key} {first[key]}' for key in sorted(differing))}."
            )
        return {"decoupled_weight_decay": args.get("decoupled_weight_decay", True)} | first

    with_decay, without = settings(True), settings(False)
    spared = [name for name in dims if not decays(name)]
    if one_group and spared and with_decay != without:
        warn(
            f"Megatron gave norms and biases no weight decay. The optimizer has one group, so they now get "
            f"{with_decay.get('weight_decay')}. To go on as before, give them a group of their own."
        )
    if one_group or not spared:
        return [with_decay | {"params": list(dims)}]
    return [with_decay | {"params": list(filter(decays, dims))}, without | {"params": spared}]


def with_own_settings(checkpoint: Checkpoint) -> Checkpoint:
    """Each group that lists its parameters by name gives way to settings for each of them, as torchtitan has them."""
    entries = dict(checkpoint.entries)
    for (optimizer, number), names in _groups(checkpoint).items():
        members = checkpoint.objects[names["params"]]() if names.get("params") in checkpoint.objects else None
        if not isinstance(members, list) or not all(isinstance(member, str) for member in members):
            continue
        if number == 1:
            warn(
                "The optimizer has several groups, and torchtitan gives each of its own the settings of its first "
                "parameter. Unless the run groups parameters alike, some get another weight decay or rate."
            )
        group = {key: entries.pop(name).value for key, name in names.items()}
        if "betas" in group and "lr" in group:
            defaults = {key: partial(copy, value) for key, value in _ADAMW_DEFAULTS.items()}
            group = {"initial_lr": group["lr"], **defaults, **group}
        head = (optimizer.removesuffix("."),) if optimizer else ()
        for key in (key for key in group if key not in ("params", "param_names")):
            paths = ((*head, f"param_groups.{member}.{key}") for member in members)
            entries |= {flat_name(path): Entry(path, group[key]) for path in paths}
    return replace(checkpoint, entries=entries)
