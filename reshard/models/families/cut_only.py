"""Families of which only the weights are declared, and not what they compute. They can be cut, but not translated.

A bias or norm that a model lacks is simply not found, so one declaration serves many.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reshard.models.families.blocks import GroupedAttention, Mlp, hidden_axis
from reshard.models.families.config import Config
from reshard.models.families.declared.deepseek import GLM4, GLM4_MOE
from reshard.models.families.declared.qwen import QWEN3_MOE
from reshard.models.families.family import QKV, Family, Model
from reshard.models.families.weights import Axis, Weight
from reshard.models.naming import Pack, Prefixes, Section

_OLDER_KEYS = {
    "hidden_size": ("n_embd", "n_embed"),
    "num_attention_heads": ("n_head",),
    "num_hidden_layers": ("n_layer",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions",),
}


@dataclass(frozen=True)
class _Positions:
    """A learnt embedding of each position."""

    hf: str
    prefixes: Prefixes
    spare: int = 0

    def __call__(self, family: Family, whole: Config, config: Config) -> Iterator[Section]:
        positions = Axis("positions", config.size("max_position_embeddings") + self.spare)
        yield Section("positions", None, (Weight("positions", self.hf, (positions, hidden_axis(config))),))


def _named(**names: str) -> tuple[Pack, ...]:
    return tuple(Pack(role, name) for role, name in names.items())


def _under(body: str, layers: str) -> Prefixes:
    return {"text": (body,), "layer": (f"{body}{layers}.{{layer}}.",), "head": ("",)}


def _in_groups(name: str) -> Pack:
    """Each KV head lies right after its queries."""
    return Pack(QKV, name, groups="kv_heads")


_ATTENTION = GroupedAttention(qkv_bias=True, output_bias=True, qk_norm=True)
_GATED = Family("", "", _ATTENTION, Mlp(bias=True), head_bias=True)
_PLAIN = replace(_GATED, mlp=Mlp(gated=False, bias=True))

_GPT = replace(_PLAIN, prefixes=_under("transformer.", "h"))
_GPT_NAMES = _named(o="attn.c_proj", up="mlp.c_fc", down="mlp.c_proj")
_CONV1D = tuple(pack._replace(transposed=True) for pack in (Pack(QKV, "attn.c_attn"), *_GPT_NAMES))
_WPE = _Positions("wpe", {"positions": ("transformer.",)})
_NEOX_MLP = _named(up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h")
_BLOOM_NAMES = _named(embedding="word_embeddings", o="self_attention.dense")

_MODEL_TYPES = {
    "gpt2": replace(_GPT, packs=(*_CONV1D, *_named(embedding="wte")), extras=(_WPE,)),
    "gpt_bigcode": replace(
        _GPT, packs=(_in_groups("attn.c_attn"), *_GPT_NAMES, *_named(embedding="wte")), extras=(_WPE,)
    ),
    "gptj": replace(
        _GPT,
        packs=_named(embedding="wte", o="attn.out_proj", up="mlp.fc_in", down="mlp.fc_out")
        + _named(q="attn.q_proj", k="attn.k_proj", v="attn.v_proj"),
    ),
    "bloom falcon": replace(_GPT, packs=(_in_groups("self_attention.query_key_value"), *_BLOOM_NAMES, *_NEOX_MLP)),
    "gpt_neox": replace(
        _PLAIN,
        prefixes=_under("gpt_neox.", "layers"),
        packs=(
            _in_groups("attention.query_key_value"),
            *_named(embedding="embed_in", head="embed_out", o="attention.dense"),
            *_NEOX_MLP,
        ),
    ),
    "opt": replace(
        _PLAIN,
        prefixes=_under("model.decoder.", "layers"),
        packs=_named(o="self_attn.out_proj", up="fc1", down="fc2"),
        extras=(_Positions("embed_positions", {"positions": ("model.decoder.",)}, spare=2),),
    ),
    "phi": replace(_PLAIN, packs=_named(o="self_attn.dense", up="mlp.fc1", down="mlp.fc2")),
    "starcoder2": replace(_PLAIN, packs=_named(up="mlp.c_fc", down="mlp.c_proj")),
    "apertus arcee jais2": _PLAIN,
    "cohere cohere2 cwm ernie4_5 exaone4 granite helium hunyuan_v1_dense ministral ministral3 olmo qwen2_5_vl_text "
    "qwen2_vl qwen2_vl_text qwen3_vl_text seed_oss stablelm vaultgemma": _GATED,
    "olmo3": replace(_GATED, attention=replace(_ATTENTION, norm_over="all heads")),
    "glm4v_text": replace(GLM4, attention=_ATTENTION, defaults={}),
    "dots1 glm4v_moe_text": replace(GLM4_MOE, attention=_ATTENTION, defaults={}),
    "qwen3_vl_moe_text": QWEN3_MOE,
}
CUT_ONLY = {name: family.like(name) for names, family in _MODEL_TYPES.items() for name in names.split()}


def cut_only_model(values: Mapping[str, Any]) -> Model | None:
    if (family := CUT_ONLY.get(str(values.get("model_type")))) is None:
        return None
    given = Config(values, {"multi_query": True})
    sizes = {key: size for key, older in _OLDER_KEYS.items() if (size := given.get(key, *older)) is not None}
    sizes.setdefault("intermediate_size", 4 * Config(sizes).size("hidden_size"))
    if family.model_type == "falcon" and given.on("new_decoder_architecture"):
        sizes["num_key_value_heads"] = given.get("num_kv_heads")
    elif family.model_type in ("falcon", "gpt_bigcode"):
        sizes["num_key_value_heads"] = 1 if given.on("multi_query") else None
    return Model(family, {**values, **sizes})
