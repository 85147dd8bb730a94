"""Sorts any checkpoint's entries into what DeepSpeed keeps apart: model, optimizer state, param groups, the rest."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.objects import TensorValue, same_value
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.roles import OptimizerState
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.errors import ReshardError, warn
from reshard.formats.deepspeed.files import MASTER
from reshard.formats.step_counts import step_count
from reshard.text import some
from reshard.transforms.optimizer_forms import MEGATRON_MASTERS

_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict")
_WITHOUT_OPTIMIZER = "or leave the optimizer out with --exclude"


@dataclass
class RunState:
    """Parameters go by the names that ``named_parameters`` gives them."""

    module: dict[str, Any] = field(default_factory=dict)  # the model's state dict
    trained: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # master and moments, by their files' names
    steps: dict[str, int] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    others: dict[EntryPath, Any] = field(default_factory=dict)


def run_state(checkpoint: Checkpoint) -> RunState:
    values: dict[str, Any] = {**checkpoint.tensors, **{name: read() for name, read in checkpoint.objects.items()}}
    roles = checkpoint.roles
    states = {name: state for name, state in roles.states.items() if state.parameter or state.rivals or state.optimizer}
    prefix = _prefix_of_trained(states) if states else _prefix_of_model(checkpoint)
    run, groups = RunState(), dict[int, dict[str, Any]]()
    own_settings: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        if state := states.get(name):
            _add_state(run, name, state, value, values[state.parameter or ""])
        elif setting := roles.group_settings.get(name):
            group = groups.setdefault(setting.group, {})
            if setting.key in group:
                raise ReshardError(
                    f"{name!r} is of a second optimizer. DeepSpeed has one: leave it out with --exclude."
                )
            group[setting.key] = value
        elif own := roles.own_settings.get(name):
            own_settings.setdefault(own.stem, {})[own.kind] = value
        elif name.startswith(prefix) and (prefix or isinstance(value, Tensor)):
            run.module[name.removeprefix(prefix)] = value
        else:
            run.others[checkpoint.path(name)] = value
    if sorted(groups) != list(range(len(groups))):
        raise ReshardError(
            f"The param groups {some(sorted(groups))} have gaps, and DeepSpeed goes by their order. "
            f"Include all of them, {_WITHOUT_OPTIMIZER}."
        )
    run.groups = [groups[number] for number in range(len(groups))] + _grouped(own_settings)
    return run


def _grouped(own_settings: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """One param group for all parameters whose settings are equal."""
    groups: list[tuple[dict[str, Any], list[str]]] = []
    for stem, own in own_settings.items():
        for settings, members in groups:
            if settings.keys() == own.keys() and all(same_setting(settings[key], own[key]) for key in own):
                members.append(stem)
                break
        else:
            groups.append((own, [stem]))
    if len(groups) > 1:
        warn(
            f"The source has settings for each parameter, which make {len(groups)} param groups. Give the new job "
            f"its groups in the order of {some(members[0] for _, members in groups)}."
        )
    return [settings | {"params": members} for settings, members in groups]


def same_setting(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):  # a learning rate may be a tensor
        a, b = (TensorValue(read_array("in a param group", tensor)) for tensor in (a, b))
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and same_value(a, b)


def _prefix_of_trained(states: dict[str, OptimizerState]) -> str:
    """What stands before the optimizer's names for parameters, in the model's."""
    prefixes, optimizers = {}, {}
    for name, state in states.items():
        if state.stem.isdecimal():
            raise ReshardError(
                f"{name!r} gives its parameter a number, and DeepSpeed needs its name. Save the optimizer with "
                f"reshard.save or torch's get_state_dict, {_WITHOUT_OPTIMIZER}."
            )
        if state.rivals:
            raise state.ambiguity()
        if state.parameter is None:
            raise ReshardError(f"{name!r} is the state of no parameter here. Include the model, {_WITHOUT_OPTIMIZER}.")
        prefixes[state.parameter.removesuffix(state.stem)] = state.parameter
        optimizers[state.optimizer] = name
    for examples, what in ((prefixes, "models"), (optimizers, "optimizers")):
        if len(examples) > 1:
            raise ReshardError(
                f"{some(map(repr, examples.values()), 2)} are of different {what}, and a DeepSpeed checkpoint has "
                "one. Choose it with --include or --exclude."
            )
    return next(iter(prefixes))


def _prefix_of_model(checkpoint: Checkpoint) -> str:
    """Only a key of the nested state counts: Hugging Face's ``model.`` is a part of the parameters' names."""
    for path in map(checkpoint.path, checkpoint.tensors):
        if len(path) > 1 and path[-2] in _MODEL_KEYS:
            return f"{flat_name(path[:-1])}."
    return ""


def _add_state(run: RunState, name: str, state: OptimizerState, value: Any, parameter: Tensor) -> None:
    key = state.kind
    files = run.trained.setdefault(state.stem, {MASTER: parameter})
    if key == "step":
        run.steps[state.stem] = step_count(name, value)
    elif isinstance(value, Tensor) and value.shape == parameter.shape:
        files[MASTER if key in MEGATRON_MASTERS else key] = value
    elif value is not None:  # SGD without momentum keeps None
        raise ReshardError(
            f"{name!r} does not have its parameter's shape, and a universal checkpoint holds no other optimizer "
            "state. Leave it out with --exclude."
        )
