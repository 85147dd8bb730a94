"""Finding the family of a config."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from reshard.models.families import declared
from reshard.models.families.blocks import Either, Experts
from reshard.models.families.family import Family, Model


@cache
def families() -> Mapping[str, Family]:
    """By ``model_type``."""
    modules = [import_module(f"{declared.__name__}.{module.name}") for module in iter_modules(declared.__path__)]
    found = (value for module in modules for value in vars(module).values() if isinstance(value, Family))
    return {family.model_type: family for family in found}


def family_of(config: Mapping[str, Any] | None) -> Family | None:
    return families().get(str(config.get("model_type"))) if config else None


def model_of(config: Mapping[str, Any] | None) -> Model | None:
    """None unless the config's family is declared. Refuses a config that lacks the sizes of its family."""
    family = family_of(config)
    return Model(family, config) if family and config else None


def stores_experts_apart(model_type: str) -> bool:
    """Whether its files have each expert's gate_proj, up_proj and down_proj, which transformers stacks as it loads."""
    if (family := families().get(model_type)) is None:
        return False
    mlp = family.mlp.then if isinstance(family.mlp, Either) else family.mlp
    return isinstance(mlp, Experts) and not any("expert_down" in pack.roles for pack in family.packs)
