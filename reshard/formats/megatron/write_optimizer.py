"""Puts optimizer state in the layout ``fully_reshardable``, which Megatron resumes at any TP, PP and DP.

Its tensors are ``optimizer.state.{param,exp_avg,exp_avg_sq}.<key>``. Its settings and step are in the common state.
"""

from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.roles import OptimizerState
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError, warn
from reshard.formats.megatron.names import EXPERTS, STATE, state_name
from reshard.formats.step_counts import step_count
from reshard.text import some
from reshard.transforms.cast import cast
from reshard.transforms.moves import WITHOUT_OPTIMIZER
from reshard.transforms.optimizer_forms import MOMENTS

_LAYOUT, _RESHARDABLE = "param_state_sharding_type", "fully_reshardable"

Settings = dict[str, Any]  # one optimizer's part of the common state


def from_torch_optimizer(checkpoint: Checkpoint, args: Mapping[str, Any]) -> tuple[Checkpoint, Settings | None]:
    """Rename the state of torch's Adam, ``state.<name>.exp_avg``. The model's weights become the masters."""
    states = {name: state for name, state in checkpoint.roles.states.items() if state.suffix}
    if unclear := next((state for state in states.values() if state.rivals), None):
        raise unclear.ambiguity()
    if not any(state.parameter in checkpoint.tensors for state in states.values()):
        return checkpoint, None
    if len(prefixes := {state.prefix for state in states.values()}) > 1:
        raise ReshardError(f"Megatron takes one optimizer, but there are {some(sorted(prefixes))}. Exclude the others.")
    if unknown := [name for name, state in states.items() if state.kind not in (*MOMENTS, "step")]:
        raise ReshardError(
            f"Only Adam's state can be written for Megatron, and {some(unknown, 2)} is not. {WITHOUT_OPTIMIZER}"
        )

    group_prefix = f"{next(iter(states.values())).optimizer}param_groups."
    group_names = {name for name in checkpoint.names if name.startswith(group_prefix)}
    step = _common_step(checkpoint, [name for name in (*states, *group_names) if name.endswith(".step")])
    given: dict[str, list[Any]] = {}
    for name in checkpoint.objects:
        if name in group_names:
            given.setdefault(name.rpartition(".")[2], []).append(checkpoint.objects[name]())

    groups = _param_groups(given, step, args)
    rest = checkpoint.without(group_names.union(states))
    progress = {"iteration": step, "opt_param_scheduler": _constant_schedule(groups[0])}
    keys = {name.partition(".")[0] for name in rest.entries}
    rest = rest.with_values({key: partial(copy, value) for key, value in progress.items() if key not in keys})
    settings = {"optimizer": {"param_groups": groups}, _LAYOUT: None}
    return rest.with_values(_megatron_states(checkpoint.tensors, states)), settings


def _constant_schedule(group: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron-LM loads no optimizer without one. It counts samples, which no step count of torch's gives."""
    rates = {"max_lr": group["max_lr"], "min_lr": group["min_lr"], "lr_decay_style": "constant"}
    decay = {"start_wd": group["weight_decay"], "end_wd": group["weight_decay"], "wd_incr_style": "constant"}
    return rates | decay | {"num_steps": 0, "lr_warmup_steps": 0, "lr_decay_steps": 1, "wd_incr_steps": 1}


def _megatron_states(tensors: Mapping[str, Tensor], states: Mapping[str, OptimizerState]) -> dict[str, Tensor]:
    renamed = {}
    for name, (prefix, stem, suffix, parameter, _) in states.items():
        if suffix == ".step":
            continue
        moments = {kind: tensors.get(f"{prefix}{stem}.{kind}") for kind in MOMENTS}
        for kind, tensor in {"param": tensors.get(parameter or ""), **moments}.items():
            if parameter is None or tensor is None or tensor.shape != tensors[parameter].shape:
                raise ReshardError(
                    f"{name!r} is not one of two moments in the shape of a parameter. {WITHOUT_OPTIMIZER}"
                )
            renamed[state_name(kind, parameter)] = cast(tensor, DTYPES["float32"], name)
    return renamed


def _common_step(checkpoint: Checkpoint, names: list[str]) -> int:
    steps = {step_count(name, checkpoint.tensors.get(name) or checkpoint.objects[name]()) for name in names}
    if len(steps) != 1:
        found = f"the steps {some(sorted(steps))}" if steps else "no step"
        raise ReshardError(
            f"Megatron's Adam has one step count for all parameters, but this one has {found}. {WITHOUT_OPTIMIZER}"
        )
    return steps.pop()


def _param_groups(given: Mapping[str, list[Any]], step: int, args: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Megatron sorts parameters into groups by its own rule, and finds their settings by ``wd_mult`` and the flags."""
    if missing := [key for key in ("lr", "betas", "eps", "weight_decay") if key not in given]:
        raise ReshardError(
            f"The optimizer's param_groups lack {some(missing)}, which Megatron needs. {WITHOUT_OPTIMIZER}"
        )
    lr, betas, eps, decay = given["lr"][0], tuple(given["betas"][0]), given["eps"][0], max(given["weight_decay"])
    max_lr, min_lr = args.get("lr") or given.get("initial_lr", [lr])[0], args.get("min_lr") or 0.0
    warn(
        f"Megatron groups parameters by its own rule. All get lr {lr}, betas {betas} and eps {eps} of the source's "
        f"first group, and all but norms and biases get weight decay {decay}. "
        f"Resume with --lr {max_lr} --min-lr {min_lr} --override-opt_param-scheduler; the schedule starts anew."
    )
    torch_flags = {key: given[key][0] for key in ("amsgrad", "maximize", "decoupled_weight_decay") if key in given}
    flags = {"lr_mult": 1.0, "is_expert_parallel": False, "is_decoupled_lr": False, "default_config": True}
    shared = {"lr": lr, "max_lr": max_lr, "min_lr": min_lr, "betas": betas, "eps": eps, "step": step}
    # Transformer Engine's Adam reads bias_correction from the group, and torch's passes over it.
    shared |= {"bias_correction": True, **flags, **torch_flags}
    return [shared | {"wd_mult": factor, "weight_decay": decay * factor} for factor in (1.0, 0.0)]


def in_reshardable_layout(
    tensors: Mapping[str, Tensor], common: Mapping[str, Any], *, expert_parallel: bool | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """``expert_parallel`` says how the job will run, if that is known."""
    states = {name: match for name in tensors if (match := STATE.fullmatch(name))}
    chain = _chain(common.get("optimizer"))
    if not states or not chain:
        if states:
            warn(
                "The optimizer's step and param_groups are missing, so Megatron can load only the model. "
                "Include them, or resume with --no-load-optim."
            )
        return dict(tensors), dict(common)

    common, content = dict(common), dict(common.get("content_metadata") or {})
    distributed = all(_LAYOUT in settings for settings in chain)
    if distributed:
        if any(settings[_LAYOUT] != _RESHARDABLE for settings in chain):
            _warn_of_new_layout(chain[0][_LAYOUT])
            content["distrib_optim_sharding_type"] = _RESHARDABLE
            common["content_metadata"] = content
            chain = [{k: v for k, v in s.items() if k != "param_state"} | {_LAYOUT: _RESHARDABLE} for s in chain]
        if expert_parallel is not None and any(EXPERTS in name for name in states):
            chain = _regrouped(chain, expert_parallel=expert_parallel)
    common["optimizer"] = chain[0] if len(chain) == 1 else dict(enumerate(chain))

    def stored_name(name: str) -> str:
        if name not in states:
            return name
        owner, kind, key = states[name].groups()
        if owner is None and len(chain) == 2 and not content.get("chained_optim_avoid_prefix"):
            owner = str(int(EXPERTS in key))
        kind = "param" if distributed and kind == "fp32_param" else kind
        return (f"chained_{owner}." if owner else "") + state_name(kind, key)

    return {stored_name(name): tensor for name, tensor in tensors.items()}, common


def _warn_of_new_layout(old: object) -> None:
    if old is not None:
        warn(f"The optimizer's layout changes from {old} to {_RESHARDABLE}, which needs Megatron-Core 0.15 or later.")


def _chain(state: object) -> list[Settings]:
    """The settings of each optimizer. Several are numbered."""
    if isinstance(state, Mapping) and "optimizer" in state:
        return [dict(state)]
    members = list(state.values()) if isinstance(state, Mapping) else state if isinstance(state, list) else []
    return members if all(isinstance(member, dict) and "optimizer" in member for member in members) else []


def _regrouped(chain: list[Settings], *, expert_parallel: bool) -> list[Settings]:
    """Under expert parallelism, and only then, the experts have an optimizer of their own."""
    if len(chain) == 1 and expert_parallel:
        groups = [group | {"is_expert_parallel": True} for group in chain[0]["optimizer"]["param_groups"]]
        return [chain[0], chain[0] | {"optimizer": chain[0]["optimizer"] | {"param_groups": groups}}]
    return chain[:1] if len(chain) == 2 and not expert_parallel else chain
