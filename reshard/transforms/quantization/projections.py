"""Which weights are the linear projections of a language model, by the names that Hugging Face's models give them."""

import re
from collections.abc import Collection
from typing import NamedTuple

# The layers in each tuple read the same input, and servers fuse them.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)
_FUSED_AS = {layer: layers[0] for layers in _FUSED for layer in layers}
_PROJECTIONS = {
    *_FUSED_AS,
    *("qkv_proj", "query_key_value", "q_b_proj", "kv_b_proj", "in_proj_qkvz", "o_proj", "out_proj", "dense"),
    *("gate_up_proj", "down_proj", "w2", "fc1", "fc2", "fc_in", "fc_out", "dense_h_to_4h", "dense_4h_to_h"),
}
_GPT2_NAMES = ("c_attn", "c_fc", "c_proj")
_LINEAR_UNDER_GPT2_NAMES = ("gpt_bigcode", "gpt_neo", "starcoder2")  # elsewhere they may be transposed, and no Linear
_TOWER = re.compile(r"(?:^|\.)((?:vision|visual|audio|multi_modal|mm_projector)\w*)\.")
_OUTSIDE_THE_LAYERS = re.compile(r"(^|\.)(\w*head|\w*embed\w*|wte|wpe|cls|classifier|score|pooler|router|lora_\w+)\.")
_SMALL_GATES = ("gate", "shared_expert_gate", "in_proj_ba", "in_proj_a", "in_proj_b", "weights_proj")
_HEAD = "lm_head"  # loaders make it even where it is tied, and so not stored
# Such heads under other names, by a module that their models store.
_OTHER_HEADS = {
    "model.decoder.embed_tokens": "proj_out",
    "biogpt.embed_tokens": "output_projection",
    "cls.predictions.transform.dense": "cls.predictions.decoder",
    "predictions.dense": "predictions.decoder",
    "lm_head.dense": "lm_head.decoder",
    "generator_predictions.dense": "generator_lm_head",
}


def layer_of(name: str) -> str:
    """``up_proj`` for ``mlp.up_proj.weight``, and for the bare parameter ``experts.up_proj``."""
    return name.removesuffix(".weight").rpartition(".")[2]


def has_known_name(name: str) -> bool:
    return layer_of(name) in _PROJECTIONS


def is_projection(name: str, model_type: str) -> bool:
    is_linear = has_known_name(name) or (layer_of(name) in _GPT2_NAMES and model_type in _LINEAR_UNDER_GPT2_NAMES)
    return is_linear and not always_stays(name)


def may_be_transposed(name: str, model_type: str) -> bool:
    return layer_of(name) in _GPT2_NAMES and model_type not in _LINEAR_UNDER_GPT2_NAMES


def always_stays(name: str) -> bool:
    """Embeddings, heads, routers, and the towers of other senses."""
    return bool(layer_of(name) in _SMALL_GATES or _TOWER.search(name) or _OUTSIDE_THE_LAYERS.search(name))


def fused_as(name: str) -> str:
    """The same for the weights that a server fuses."""
    layer = layer_of(name)
    return name.removesuffix(".weight").removesuffix(layer) + _FUSED_AS.get(layer, layer)


class Kept(NamedTuple):
    """The modules that a loader must not expect codes for."""

    names: list[str]
    patterns: list[str]  # for those that have other names in a loader, as the parts of a multimodal model do

    @staticmethod
    def of(weights: Collection[str], quantized: Collection[str]) -> "Kept":
        modules = [name.removesuffix(".weight") for name in weights]
        towers = dict.fromkeys(match[1] for match in map(_TOWER.search, modules) if match)
        patterns = [rf"(.*\.)?{tower}\." for tower in towers]
        for module in modules if towers else ():
            if "layers." in module and not _TOWER.search(module):
                inner = module[module.index("layers.") :]
                patterns.append(rf".*language_model\.(model\.)?{re.escape(inner)}$")
        stacks = {experts_of(name) for name in weights} - {experts_of(name) for name in quantized} - {""}
        patterns += (rf"{re.escape(stack)}\." for stack in sorted(stacks))
        patterns += [r".*\.router$"] if "gate" in map(layer_of, weights) else []  # as transformers renames some
        heads = (head for sign, head in _OTHER_HEADS.items() if sign in modules or f"{sign}.weight" in quantized)
        return Kept(list(dict.fromkeys([*modules, *sorted(stacks), _HEAD, *heads])), patterns)


def experts_of(name: str) -> str:
    """The one module that loaders make of a layer's routed experts. Empty for any other weight."""
    before, experts, _ = name.partition(".experts.")
    return f"{before}.experts" if experts else ""
