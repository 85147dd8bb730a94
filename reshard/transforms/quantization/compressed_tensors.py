"""The config of the compressed-tensors library, which several schemes share."""

from collections.abc import Sequence
from typing import Any

from reshard.errors import InvalidError
from reshard.sharding.box import Shape
from reshard.transforms.quantization.projections import Kept
from reshard.transforms.quantization.scheme import StoredWeight
from reshard.transforms.quantization.settings import Settings, section, stated_blocks

METHOD = "compressed-tensors"


def weight_settings(settings: Settings, kind: str) -> list[Settings]:
    """Of each group whose weights are of this kind, "int" or "float". Shapes then tell which one a weight is in."""
    groups = section(settings, "config_groups")
    found = (section(section(groups, name), "weights") for name in groups)
    return [weights for weights in found if weights and weights.get("type", "int") == kind]


def blocks_in(groups: Sequence[Settings]) -> list[Shape]:
    found = []
    for group in groups:
        block = group.get("block_structure")
        found += stated_blocks(*block) if isinstance(block, list) else stated_blocks(1, group.get("group_size"))
    return found


def check_zero_point(stored: StoredWeight, groups: Sequence[Settings]) -> None:
    if groups and all(group.get("symmetric") is False for group in groups) and "zero_point" not in stored.sides:
        raise InvalidError("it has no zero_point tensor, though the config says that it is not symmetric")


def further_change(settings: Settings) -> str | None:
    """What else has been done to the weights, so that their codes alone do not give the plain model."""
    if section(settings, "sparsity_config").get("format", "dense") != "dense":
        return "sparsity_config"
    return "transform_config" if section(section(settings, "transform_config"), "config_groups") else None


def settings_for(format: str, weights: Settings, activations: Settings | None, kept: Kept) -> dict[str, Any]:
    """Both are symmetric floats, unless they say otherwise. Activations are quantised as the model runs."""
    group = {
        "targets": ["Linear"],
        "format": format,
        "weights": {"type": "float", "symmetric": True, "dynamic": False, **weights},
        "input_activations": activations and {"type": "float", "symmetric": True, "dynamic": True, **activations},
    }
    return {
        "quant_method": METHOD,
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [*kept.names, *(f"re:{pattern}" for pattern in kept.patterns)],
    }
