"""Optimizer state is stored by parameter name, so that it fits any job with the same model."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.errors import ReshardError, warn
from reshard.text import count, some
from reshard.training.live.state import State
from reshard.training.live.tensors import is_placed, placed_like


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_names(state: State, path: EntryPath) -> dict[int, list[str]]:
    """The names of an optimizer's parameters, by its own numbers for them. Empty if the state has none of them."""
    optimizer, own = state.optimizers[path]
    if any(module.is_fsdp1 for module in state.modules):
        raise ReshardError(
            "FSDP1 flattens the parameters that an optimizer sees. Put the results of "
            "torch.distributed.checkpoint.state_dict.get_state_dict in the state, not the model and the optimizer."
        )
    numbers = [number for group in own["param_groups"] for number in group["params"]]
    identities = dict(zip(numbers, map(id, parameters_of(optimizer)), strict=True))
    of_modules = [module.parameter_names() for module in state.modules]
    for names in of_modules:
        if all(identity in names for identity in identities.values()):
            return {number: names[identity] for number, identity in identities.items()}

    # The parameters are not all of one module, so each goes by its whole name in the state.
    known = {id(entry.value): [name] for name, entry in state.entries.items()}
    for module, names in reversed(list(zip(state.modules, of_modules, strict=True))):
        known |= {identity: [flat_name((*module.path, n)) for n in found] for identity, found in names.items()}
    strangers = {n: p for n, p in zip(numbers, parameters_of(optimizer), strict=True) if id(p) not in known}
    if strangers and (len(strangers) < len(identities) or state.modules):
        _check_strangers(state, flat_name(path), strangers)
    if len(strangers) == len(identities):
        return {}
    # With their number in the name, a pipeline stage that has only some of them cannot take the state of others.
    known |= {id(parameter): [f"unnamed_{n}_of_{len(strangers)}"] for n, parameter in enumerate(strangers.values())}
    return {number: known[identity] for number, identity in identities.items()}


def _check_strangers(state: State, name: str, strangers: dict[int, torch.Tensor]) -> None:
    """Master copies and a loss's own parameters are fine. Those that a module has since replaced train nothing."""
    stepped = {id(p) for optimizer, _ in state.optimizers.values() for p in parameters_of(optimizer)}
    own = (p for module in state.modules for p in module.module.parameters())
    idle = {(p.shape, p.dtype, p.device) for p in own if p.requires_grad and id(p) not in stepped and not is_lazy(p)}
    found = (
        f"The optimizer {name!r} has {count(len(strangers), 'parameter')} that nothing in the state holds "
        f"(at the positions {some(list(strangers))})"
    )
    if any(p.is_meta or is_lazy(p) or (p.shape, p.dtype, p.device) in idle for p in strangers.values()):
        raise ReshardError(
            f"{found}. Add their module to the state. If the model was sharded or moved with to_empty after the "
            "optimizer was made, make the optimizer again."
        )
    warn(f"{found}. Their moments go by position. Their values are in no checkpoint unless you add them to the state.")


def placed_beside(key: str, value: Any, parameter: torch.Tensor) -> Any:
    """Optimizers make their moments in the shape of a local tensor, but do not copy the fields that place it."""
    follows = is_placed(parameter) and isinstance(value, torch.Tensor) and key != "step"
    return (
        placed_like(value, parameter) if follows and value.shape == parameter.shape and not is_placed(value) else value
    )


def named_state(state: State, path: EntryPath) -> dict[str, Any]:
    """An optimizer's state as torch's ``get_state_dict`` gives it; by position if its parameters have no names."""
    (optimizer, own), names = state.optimizers[path], parameter_names(state, path)
    numbers = (number for group in own["param_groups"] for number in group["params"])
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
        if is_placed(parameter) and number in own["state"]:
            own["state"][number] = {
                key: placed_beside(key, value, parameter) for key, value in own["state"][number].items()
            }
    if not names:
        return own
    return own | {
        "state": {names[key][0] if key in names else key: values for key, values in own["state"].items()},
        "param_groups": [group | {"params": [names[n][0] for n in group["params"]]} for group in own["param_groups"]],
    }
