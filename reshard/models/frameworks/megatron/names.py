"""What Megatron calls each role. The first name of a role is its key in a distributed checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from reshard.models.families.blocks import head_axes
from reshard.models.families.dialect import dialect_of
from reshard.models.families.family import QKV, Model
from reshard.models.families.features import Settings
from reshard.models.forms import Form, Padded, Rotary, latent_rotary_pairs
from reshard.models.naming import Naming, Pack, Prefixes

LANGUAGE_MODEL = "language_model."  # where the text model lies beside a vision tower

_FUSED_NORM = "layer_norm_{kind}"  # Transformer Engine keeps a norm inside the linear layer that follows it
_LINEAR_PARTS = {"q": "query", "k": "key", "v": "value", "z": "z", "b": "beta", "a": "alpha"}


def _within(module: str, *packs: Pack) -> Iterator[Pack]:
    return (pack._replace(name=f"{module}.{pack.name}") for pack in packs)


def _mlp(role: str, *modules: str) -> Iterator[Pack]:
    """Each of ``modules`` has ``{}`` for the name of a linear layer."""
    gate, up = f"{role}gate", f"{role}up"
    for module in modules:
        first = module.replace("{}", "linear_fc1")
        yield from (Pack((gate, up), first), Pack(up, first, without=gate))
        if "{kind}" not in first:  # with singleton_local_shards
            yield from (Pack(gate, f"{first}.{{kind}}_w"), Pack(up, f"{first}.{{kind}}_v"))
    yield from (Pack(f"{role}down", module.replace("{}", "linear_fc2")) for module in modules)


# In the order of a layer's named_parameters(), which the optimizer's buckets follow. Transformer Engine's names lead.
LAYER = (
    Pack("attention_norm", "input_layernorm", beside="kv_up"),
    *_within(
        "self_attention",
        Pack("sinks", "core_attention.softmax_offset"),
        Pack("index_q", "core_attention.indexer.linear_wq_b"),
        Pack("index_k", "core_attention.indexer.linear_wk"),
        Pack("index_k_norm", "core_attention.indexer.k_norm"),
        Pack("index_weights", "core_attention.indexer.linear_weights_proj"),
        Pack("o", "linear_proj"),
        Pack("after_attention_norm", "linear_proj.post_layernorm"),
        Pack("attention_norm", f"linear_qkv.{_FUSED_NORM}", beside="k"),
        Pack(("q", "q_gate", "k", "v"), "linear_qkv", groups="kv_heads"),
        Pack(QKV, "linear_qkv", groups="kv_heads"),
        Pack("q", "linear_q_proj"),
        Pack("q_down", "linear_q_down_proj"),
        Pack("q_down_norm", f"linear_q_up_proj.{_FUSED_NORM}"),
        Pack("q_up", "linear_q_up_proj"),
        Pack("kv_down", "linear_kv_down_proj"),
        Pack("kv_down_norm", f"linear_kv_up_proj.{_FUSED_NORM}"),
        Pack("kv_up", "linear_kv_up_proj"),
        Pack("q_norm", "q_layernorm"),
        Pack("q_down_norm", "q_layernorm"),
        Pack("k_norm", "k_layernorm"),
        Pack("kv_down_norm", "kv_layernorm"),
        Pack("linear_dt_bias", "dt_bias"),
        Pack("linear_a_log", "A_log"),
        Pack("attention_norm", f"in_proj.{_FUSED_NORM}", beside="linear_o"),
        *(Pack(f"linear_{part}", f"in_proj.{{kind}}.{name}") for part, name in _LINEAR_PARTS.items()),
        Pack(tuple(f"linear_{part}" for part in _LINEAR_PARTS), "in_proj"),
        *(Pack(f"conv_{part}", f"conv1d.{{kind}}.{_LINEAR_PARTS[part]}") for part in "qkv"),
        Pack(("conv_q", "conv_k", "conv_v"), "conv1d"),
        Pack("linear_norm", "out_norm"),
        Pack("linear_o", "out_proj"),
    ),
    Pack("attention_norm", "input_layernorm"),
    Pack("mlp_norm", f"mlp.linear_fc1.{_FUSED_NORM}", without="router"),
    Pack("mlp_norm", "pre_mlp_layernorm"),
    Pack("mlp_norm", f"mlp.linear_fc1.{_FUSED_NORM}"),
    *_mlp("", "mlp.{}"),
    Pack("after_mlp_norm", "mlp.linear_fc2.post_layernorm"),
    Pack("router", "mlp.router"),
    Pack("router_balance", "mlp.router.expert_bias"),
    *_mlp(
        "expert_",
        "mlp.experts.experts.{}",
        "mlp.experts.experts.{expert}.{}",
        "mlp.experts.local_experts.{expert}.{}",
        "mlp.experts.{}.{kind}{expert}",
    ),
    Pack("shared_output_gate", "mlp.shared_experts.gate_{kind}"),
    *_mlp("shared_", "mlp.shared_experts.{}"),
)
_OUTSIDE_LAYERS = (
    Pack("embedding", "embedding.word_embeddings"),
    Pack("final_norm", "decoder.final_layernorm"),
    Pack("head", "output_layer"),
    Pack("mtp_embedding_norm", "enorm"),
    Pack("mtp_hidden_norm", "hnorm"),
    Pack("mtp_projection", "eh_proj"),
    Pack("mtp_final_norm", "final_layernorm"),
)
_TOWER = (
    Pack("patches", "patch_embed.proj"),
    Pack("patch_positions", "pos_embed"),
    Pack("vision_attention_norm", f"self_attention.linear_qkv.{_FUSED_NORM}"),
    Pack("vision_o", "self_attention.linear_proj"),
    Pack(("vision_q", "vision_k", "vision_v"), "self_attention.linear_qkv", groups="vision_heads"),
    Pack("vision_mlp_norm", f"mlp.linear_fc1.{_FUSED_NORM}"),
    *_mlp("vision_", "mlp.{}"),
    Pack("merger_norm", "patch_norm"),
    Pack("merger_up", "linear_fc1"),
    Pack("merger_down", "linear_fc2"),
)
_MBRIDGE_MERGER = (
    Pack("merger_norm", "decoder.final_layernorm"),
    Pack("merger_up", "projection.encoder.linear_fc1"),
    Pack("merger_down", "projection.encoder.linear_fc2"),
)
# Megatron-Core has no norms of outputs. Above are Megatron-Bridge's names, and here mcore-bridge's and then mbridge's.
_OUTPUT_NORMS = (
    Pack("after_attention_norm", "self_attention.post_self_attn_layernorm"),
    Pack("after_mlp_norm", "mlp.post_mlp_layernorm"),
    Pack("after_attention_norm", "post_self_attn_layernorm"),
    Pack("after_mlp_norm", "post_mlp_layernorm"),
)
_OWN_LATENT_NORMS = (
    Pack("q_down_norm", "self_attention.q_layernorm"),
    Pack("kv_down_norm", "self_attention.kv_layernorm"),
)
# The local layers give their norms the fused names, even before experts, but not under latent attention.
_LOCAL = (
    *_OWN_LATENT_NORMS,
    Pack("mlp_norm", "pre_mlp_layernorm", beside="kv_up"),
    Pack("mlp_norm", f"mlp.linear_fc1.{_FUSED_NORM}"),
)


def names_depend_on_layers(model: Model) -> bool:
    """On whether they are Transformer Engine's or Megatron's local ones, which lack linear and sparse attention."""
    return (model.has("router") or model.has("kv_up")) and not (model.has("linear_o") or model.has("index_q"))


def naming(model: Model, *, local: bool = False, stacked: bool = True) -> Naming:
    """The options choose what is written. Either way, all is read."""
    first = _LOCAL if local else _OWN_LATENT_NORMS if model.has("index_q") else ()
    packs, prefixes = (*first, *LAYER, *_OUTSIDE_LAYERS, *_TOWER), _prefixes(model, stacked=stacked)
    packs = (*_OUTPUT_NORMS, *packs) if dialect_of(model).mcore_bridge_norms else (*packs, *_OUTPUT_NORMS)
    if model.family.model_type == "qwen2_5_vl":  # Megatron-Bridge runs transformers' own tower, and mbridge another
        tower = {section: (model.hf.prefixes[section][0], *prefixes[section]) for section in ("vision", "vision_layer")}
        own = [pack for pack in model.hf.packs if pack.roles[0].startswith(("vision", "merger"))]
        packs, prefixes = (
            (*own, *packs, *_MBRIDGE_MERGER),
            {**prefixes, **tower, "merger": ("visual.merger.", "vision_model.")},
        )
    return Naming("Megatron", packs, prefixes)


def _prefixes(model: Model, *, stacked: bool) -> Prefixes:
    texts = (LANGUAGE_MODEL, "") if model.has("patches") else ("", LANGUAGE_MODEL)
    layers = ("decoder.layers.", "decoder.layers.{layer}.")
    mtp = [f"{text}mtp.layers.{{layer}}." for text in texts]
    return {
        "text": texts,
        "layer": [text + layer for text in texts for layer in (layers if stacked else layers[::-1])],
        "head": texts,
        "mtp": mtp,
        "mtp_layer": [f"{start}{name}." for start in mtp for name in ("transformer_layer", "mtp_model_layer")],
        "vision": ("vision_model.",),
        "vision_layer": ("vision_model.decoder.layers.", "vision_model.decoder.layers.{layer}."),
        "merger": ("vision_model.merger.",),
        "deepstack_layer": [f"vision_model.decoder.deepstack_merger_list.{layer}" for layer in ("", "{layer}.")],
    }


def with_values(naming: Naming, model: Model, settings: Settings, *, hf: Settings, in_pairs: bool, rows: int) -> Naming:
    """With the vocabulary's padding, and the order of rotary rows and centre of norms where they depart from ``hf``."""
    forms: dict[str, Form] = dict(_rotary_forms(model, settings, in_pairs=in_pairs))
    if rows != model.axes["vocab"].units:
        forms |= dict.fromkeys(("embedding", "head"), Padded(rows))
    centred, centred_in_hf = (each["layernorm_zero_centered_gamma"] for each in (settings, hf))
    norms = {role for role, _ in model.weights if role.endswith("_norm") and not role.startswith(("vision", "merger"))}
    # Even Qwen3-Next, whose other norms are centred on zero, has a plain one in its linear attention.
    offsets = {role: (centred_in_hf and role != "linear_norm") - centred for role in norms}
    return replace(naming, forms=forms, offsets=offsets)


def _rotary_forms(model: Model, settings: Settings, *, in_pairs: bool) -> Mapping[str, Form]:
    if model.has("kv_up"):  # Megatron always has pairs here, at the end of each head
        return {} if in_pairs else latent_rotary_pairs(model)
    if settings["rotary_interleaved"] == in_pairs:
        return {}
    width = head_axes(model.config)[0].width
    form = Rotary(width, range(int(width * settings["rotary_percent"])), in_pairs=not in_pairs)
    return dict.fromkeys(("q", "k", "q_norm", "k_norm"), form)
