"""Megatron's HybridModel, where it holds what a GPTModel could: there, attention and MLP each count as a layer.

::

    hybrid_layer_pattern    G  E    G  E    *  E
    decoder.layers.         0  1    2  3    4  5
    in a GPTModel            0       1       2
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from reshard.models.families.family import Model
from reshard.models.families.features import Settings
from reshard.transforms.moves import Move
from reshard.transforms.recipes.run import Run

_PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")
_DECODER = r"^((?:language_model\.)?decoder\.)"
_MLP = ("mlp.", "pre_mlp_layernorm.")


def as_gpt_settings(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings stay as they are, to be refused by name, unless attention and MLP take turns."""
    pattern = next((str(given[key]) for key in _PATTERNS if given.get(key)), "").partition("/")[0].replace("|", "")
    if not re.fullmatch(r"([G*][-E])+", pattern) or given.get("window_attn_skip_freq") or given.get("no_rope_freq"):
        return given
    return {
        **given,
        **dict.fromkeys((*_PATTERNS, "mtp_hybrid_override_pattern", "is_hybrid_model")),
        "num_layers": len(pattern) // 2,
        "moe_layer_freq": [int(symbol == "E") for symbol in pattern[1::2]],
        "linear_attention_freq": [int(symbol == "G") for symbol in pattern[::2]],
        "experimental_attention_variant": "gdn" if "G" in pattern else None,
    }


def hybrid_settings(model: Model) -> Settings:
    kinds = zip(model.layers_with("linear_o"), model.layers_with("router"), strict=True)
    pattern = "".join("*G"[linear] + "-E"[experts] for linear, experts in kinds)
    return {
        "is_hybrid_model": True,
        "hybrid_layer_pattern": pattern,
        "num_layers": len(pattern),
        "moe_layer_freq": [int(symbol == "E") for symbol in pattern],
        "linear_attention_freq": [int(symbol == "G") for symbol in pattern],
    }


def is_hybrid(run: Run) -> bool:
    configs = run.scope.configs.values()
    return any(as_gpt_settings(config) is not config for config in configs) or any(
        re.match(rf"{_DECODER}final_norm\.", name) for name in run.checkpoint.tensors
    )


def join_layers(run: Run) -> None:
    def joined(name: str) -> str:
        name = re.sub(rf"{_DECODER}layers\.(\d{{1,5}})\.", lambda m: f"{m[1]}layers.{int(m[2]) // 2}.", name)
        name = re.sub(r"\.mtp_model_layer\.layers\.[01]\.", ".mtp_model_layer.", name)
        return re.sub(rf"{_DECODER}final_norm\.", r"\1final_layernorm.", name)

    run.accounted -= _rename(run, joined)


def split_layers(run: Run) -> None:
    def split(name: str) -> str:
        if match := re.match(rf"{_DECODER}layers\.(\d+)\.(.+)", name):
            return f"{match[1]}layers.{2 * int(match[2]) + match[3].startswith(_MLP)}.{match[3]}"
        if match := re.match(r"(.*mtp\.layers\.\d+)\.transformer_layer\.(.+)", name):
            return f"{match[1]}.mtp_model_layer.layers.{int(match[2].startswith(_MLP))}.{match[2]}"
        return re.sub(rf"{_DECODER}final_layernorm\.", r"\1final_norm.", name)

    _rename(run, split)


def _rename(run: Run, new_name: Callable[[str], str]) -> set[str]:
    moves = [Move((name,), (new,)) for name in run.parameters() if (new := new_name(name)) != name]
    run.move(moves)
    return {move.targets[0] for move in moves}
