"""A model's parameters as the Trainer hands them to its optimizer: those with weight decay, then the others."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.errors import ReshardError
from reshard.formats.pytorch.optimizer_keys import UnknownOrder, is_numbered, names_by_order, recorded_names, rekeyed
from reshard.formats.pytorch.trees import Tree
from reshard.formats.trainer import adapters
from reshard.transforms.lora.adapter import PREFIX
from reshard.transforms.moves import renamed

if TYPE_CHECKING:
    from reshard.interop.pretrained import Pretrained


def _pretrained(model: Checkpoint) -> Pretrained:
    config = model.config()
    if config is None:
        raise UnknownOrder(f"there is no {CONFIG} to build the model from")
    try:
        return _built(json.dumps(config))
    except ReshardError as error:
        raise UnknownOrder(str(error).rstrip(".")) from None


@lru_cache(maxsize=1)
def _built(text: str) -> Pretrained:
    from reshard.interop.pretrained import Pretrained

    match config := json.loads(text):
        case {"architectures": [str(name)]}:
            return Pretrained.build(config, name.removeprefix("FSDP"))
    raise ReshardError(f"{CONFIG} does not name the model's class.")


def with_names_in_memory(model: Checkpoint) -> Checkpoint:
    """Under the names of the live model, tied ones too. A model that transformers cannot build keeps its names."""
    if adapters.are_adapter_names(model.tensors):
        return renamed(model, adapters.names_in_memory(model.tensors, adapters.whole_modules(model)))
    with suppress(UnknownOrder):
        pretrained = _pretrained(model)
        model = pretrained.in_memory(model)
        for names in pretrained.ties:
            if stored := [name for name in names if name in model.tensors]:
                model = model.with_values({name: model.tensors[stored[0]] for name in names if name not in stored})
    return model


def trainer_groups(model: Checkpoint) -> tuple[list[str], list[str]]:
    """All that may be in each of the two groups. Raises ``UnknownOrder``."""
    if adapters.are_adapter_names(model.tensors):
        return _adapter_groups(model)
    pretrained = _pretrained(model)
    names = [name for name, _ in pretrained.module.named_parameters()]
    for name in names:
        if name not in model.tensors or model.tensors[name].shape != pretrained.shapes[name]:
            raise UnknownOrder(f"the {pretrained.name} of its config has a {name!r} that the weights do not fit")
    decayed = _decayed(pretrained)
    return [name for name in names if name in decayed], [name for name in names if name not in decayed]


def _decayed(pretrained: Pretrained) -> set[str]:
    from transformers import Trainer

    unbound: Any = Trainer.get_decay_parameter_names  # it does not look at its trainer
    return set(unbound(None, pretrained.module))


def _adapter_groups(adapter: Checkpoint) -> tuple[list[str], list[str]]:
    names = list(adapter.tensors)
    spared = {name for name in names if name.endswith(".bias")}
    vectors = (name for name, tensor in adapter.tensors.items() if len(tensor.shape) < 2 and name not in spared)
    if CONFIG in adapter.assets or any(".lora_" not in name for name in vectors):  # only the base knows its norms
        base = _pretrained(adapter)
        own = [name for name, _ in base.module.named_parameters(remove_duplicate=False)]
        names, undecayed = adapters.in_order(names, own, base.base_prefix), set(own) - _decayed(base)
        spared |= {name for name in names if adapters.on_disk(name).removeprefix(PREFIX) in undecayed}
    return [name for name in names if name not in spared], [name for name in names if name in spared]


def with_names(optimizer: Tree, model: Checkpoint) -> Tree:
    """Raises ``UnknownOrder`` unless each number's parameter is certain."""
    if not is_numbered(optimizer):
        return optimizer
    return rekeyed(optimizer, recorded_names(optimizer, model.tensors) or _derived_names(optimizer, model))


def _derived_names(optimizer: Tree, model: Checkpoint) -> dict[int, str]:
    groups, shapes = optimizer["param_groups"], {name: tensor.shape for name, tensor in model.tensors.items()}
    if len(groups) != 2 or groups[1].get("weight_decay"):
        raise UnknownOrder("its param groups are the training script's own, and not the Trainer's two")
    if adapters.are_adapter_names(shapes) and CONFIG not in model.assets:
        candidates = adapters.in_order_of_shapes(optimizer, shapes), list[str]()
    else:
        candidates = trainer_groups(model)
    runs = [(group["params"], names) for group, names in zip(groups, candidates, strict=True)]
    return names_by_order(optimizer, runs, shapes)
