"""Qwen: dense, with experts, with linear attention, and with a vision tower."""

from dataclasses import replace

from reshard.models.families.blocks import (
    EXPERT_COUNT,
    Either,
    Experts,
    GroupedAttention,
    Mlp,
    SharedExperts,
    gated_delta_net,
)
from reshard.models.families.config import Config
from reshard.models.families.declared.llama import ATTENTION
from reshard.models.families.dialect import ATTENTION_BIAS, CENTRED_NORMS, PARTIAL_ROPE, Dialect
from reshard.models.families.extras import MultiTokenPrediction, QwenVision
from reshard.models.families.family import QKV, STACKED_EXPERTS, Family, text_prefixes
from reshard.models.families.features import (
    ExpertKeys,
    HfConfig,
    LinearSizes,
    SoftmaxRouter,
    Switches,
    Window,
    every_other_layer,
)
from reshard.models.families.vllm_class import INNER_ROUTER, VllmClass
from reshard.models.naming import Pack, Prefixes


def _has_experts(config: Config, layer: int) -> bool:
    if layer in (config.listed("mlp_only_layers") or ()) or not config.count(*EXPERT_COUNT, least=0):
        return False
    return (layer + 1) % config.size("decoder_sparse_step", default=1) == 0


def _dense_layers(flags: list[int]) -> HfConfig:
    return {"mlp_only_layers": [layer for layer, flag in enumerate(flags) if not flag]}


def _slides(config: Config, layer: int) -> bool:
    return layer >= config.size("max_window_layers", default=28, least=0)


def _qwen2_moe_slides(config: Config, layer: int) -> bool:
    return every_other_layer(config, layer) and not _slides(config, layer)


def _is_linear(config: Config, layer: int) -> bool:
    if kind := config.of_layer("layer_types", layer):
        return bool(kind == "linear_attention")
    return (layer + 1) % config.size("full_attention_interval", default=4) != 0


def _tower(*towers: str) -> Prefixes:
    inner = {"vision": "", "vision_layer": "blocks.{layer}.", "merger": "merger."}
    inner["deepstack_layer"] = "deepstack_merger_list.{layer}."
    return {section: tuple(tower + prefix for tower in towers) for section, prefix in inner.items()}


_SHARED = SharedExperts("mlp.shared_expert", "shared_expert_intermediate_size", gate="mlp.shared_expert_gate")
_EXPERT_KEYS = ExpertKeys("num_experts", "moe_intermediate_size", _dense_layers)
_SHARED_KEY = Switches({"shared_expert_intermediate_size": "moe_shared_expert_intermediate_size"})
_ROUTER = SoftmaxRouter("norm_topk_prob")
_WINDOW = Window("use_sliding_window", _slides)

QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    GroupedAttention(qkv_bias=True),
    Mlp(),
    defaults={"rms_norm_eps": 1e-6, "sliding_window": 4096},
    megatron=Dialect((_WINDOW,)),
    vllm=VllmClass(biased=QKV, reads_head_dim=False),
)
QWEN2_MOE = QWEN2.like(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    attention=GroupedAttention(qkv_bias="qkv_bias"),
    mlp=Either(_has_experts, Experts(shared=_SHARED), Mlp()),
    defaults={"qkv_bias": True, "num_experts_per_tok": 4},
    megatron=Dialect(
        (
            Switches({"qkv_bias": "add_qkv_bias"}),
            Window("use_sliding_window", _qwen2_moe_slides),
            _EXPERT_KEYS,
            _SHARED_KEY,
            _ROUTER,
        )
    ),
)
_NORMED = replace(ATTENTION, qk_norm=True)
QWEN3 = QWEN2.like(
    "qwen3",
    "Qwen3ForCausalLM",
    attention=_NORMED,
    defaults={"head_dim": 128},
    megatron=Dialect((_WINDOW, ATTENTION_BIAS)),
    torchtitan=True,
    vllm=VllmClass(),
)
QWEN3_MOE = QWEN2.like(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    attention=_NORMED,
    mlp=Either(_has_experts, Experts(), Mlp()),
    defaults={"num_experts_per_tok": 8},
    megatron=Dialect((ATTENTION_BIAS, Window("use_sliding_window"), _EXPERT_KEYS, _ROUTER)),
    torchtitan=True,
    vllm=VllmClass((INNER_ROUTER,)),
)

_MTP = MultiTokenPrediction(
    "mtp_num_hidden_layers",
    ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    {"mtp": ("mtp.",), "mtp_layer": ("mtp.layers.{layer}.",)},
)
_HYBRID_PACKS = (
    Pack(("q", "q_gate"), "self_attn.q_proj", groups="heads"),
    Pack(("conv_q", "conv_k", "conv_v"), "linear_attn.conv1d"),
)
_HYBRID = Dialect((ATTENTION_BIAS, CENTRED_NORMS, LinearSizes()), rope=PARTIAL_ROPE)
_LINEAR_QKV = ("linear_q", "linear_k", "linear_v")
QWEN3_NEXT = QWEN2.like(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    attention=Either(_is_linear, gated_delta_net, replace(_NORMED, gated=True)),
    mlp=QWEN2_MOE.mlp,
    extras=(_MTP,),
    packs=(
        *_HYBRID_PACKS,
        Pack((*_LINEAR_QKV, "linear_z"), "linear_attn.in_proj_qkvz", groups="linear_key_heads"),
        Pack(("linear_b", "linear_a"), "linear_attn.in_proj_ba", groups="linear_key_heads"),
    ),
    # Qwen3-Next's releases have one layer of multi-token prediction, and no key for it.
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "mtp_num_hidden_layers": 1, "norm_topk_prob": True}
    | {"num_experts_per_tok": 10},
    megatron=_HYBRID.plus(_EXPERT_KEYS, _SHARED_KEY, _ROUTER),
    vllm=VllmClass((INNER_ROUTER,), tied=False),
)
QWEN3_5_TEXT = QWEN3_NEXT.like(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    mlp=Mlp(),
    packs=(*_HYBRID_PACKS, Pack(_LINEAR_QKV, "linear_attn.in_proj_qkv")),
    prefixes=text_prefixes("model.", "model.language_model."),
    megatron=_HYBRID,
)
QWEN3_5_MOE_TEXT = QWEN3_5_TEXT.like(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    mlp=Experts(shared=_SHARED),
    defaults={"num_experts_per_tok": 8},
    megatron=_HYBRID.plus(_EXPERT_KEYS, _SHARED_KEY, SoftmaxRouter(True)),
)

_VISION_QKV = Pack(("vision_q", "vision_k", "vision_v"), "attn.qkv")
QWEN2_5_VL = QWEN2.like(
    "qwen2_5_vl",
    "Qwen2_5_VLForConditionalGeneration",
    extras=(QwenVision("2.5", _tower("visual.", "model.visual.")),),
    packs=(_VISION_QKV,),
    prefixes=text_prefixes("model.", "model.language_model."),
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80},
    megatron=QWEN2.megatron,
)
_TOWER = QwenVision("3", _tower("model.visual."))
_TOWER_PACKS = (_VISION_QKV, Pack("vision_up", "mlp.linear_fc1"), Pack("vision_down", "mlp.linear_fc2"))
_BESIDE_TOWER = text_prefixes("model.language_model.")
QWEN3_VL = QWEN3.like(
    "qwen3_vl",
    "Qwen3VLForConditionalGeneration",
    extras=(_TOWER,),
    packs=_TOWER_PACKS,
    prefixes=_BESIDE_TOWER,
    defaults={"rope_theta": 500000.0},
    megatron=Dialect(),
)
QWEN3_VL_MOE = QWEN3_MOE.like(
    "qwen3_vl_moe",
    "Qwen3VLMoeForConditionalGeneration",
    extras=(_TOWER,),
    # The releases have their experts transposed under the same names. transformers too goes by the shape.
    packs=(
        *_TOWER_PACKS,
        *(pack._replace(if_fits=True) for pack in STACKED_EXPERTS),
        *(pack._replace(transposed=True) for pack in STACKED_EXPERTS),
    ),
    prefixes=_BESIDE_TOWER,
    defaults={"rope_theta": 500000.0, "num_experts_per_tok": 4, "sliding_window": None},
    megatron=Dialect((_EXPERT_KEYS, SoftmaxRouter(True))),
)
QWEN3_5 = QWEN3_5_TEXT.like(
    "qwen3_5",
    "Qwen3_5ForConditionalGeneration",
    extras=(_MTP, _TOWER),
    packs=(*QWEN3_5_TEXT.packs, *_TOWER_PACKS),
    prefixes=_BESIDE_TOWER,
    megatron=_HYBRID,
)
QWEN3_5_MOE = QWEN3_5.like(
    "qwen3_5_moe",
    "Qwen3_5MoeForConditionalGeneration",
    mlp=QWEN3_5_MOE_TEXT.mlp,
    defaults=QWEN3_5_MOE_TEXT.defaults,
    megatron=QWEN3_5_MOE_TEXT.megatron,
)
