"""DeepSeek, and the families that took over its experts."""

from dataclasses import replace

from reshard.models.families.blocks import Either, Experts, GroupedAttention, LatentAttention, Mlp, Norms, SharedExperts
from reshard.models.families.config import Config
from reshard.models.families.dialect import OUTPUT_NORMS, PARTIAL_ROPE, Dialect
from reshard.models.families.extras import MultiTokenPrediction
from reshard.models.families.family import FUSED_MLP, QKV, Family
from reshard.models.families.features import DeepSeekRouter, ExpertKeys, Fixed, LatentSizes, Rope, Same, Switches
from reshard.models.families.vllm_class import INNER_ROUTER, ROUTED, VllmClass
from reshard.models.naming import Pack


def _has_experts(config: Config, layer: int) -> bool:
    if kind := config.of_layer("mlp_layer_types", layer):
        return bool(kind == "sparse")
    return layer >= config.size("first_k_dense_replace", default=0, least=0)


_EXPERTS = Experts(shared=SharedExperts("mlp.shared_experts", "moe_intermediate_size", count="n_shared_experts"))
_BALANCED_EXPERTS = replace(_EXPERTS, balance="gate.e_score_correction_bias")
_MTP = MultiTokenPrediction(
    "num_nextn_predict_layers",
    ("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    dict.fromkeys(("mtp", "mtp_layer"), ("model.layers.{after_last}.",)),
    copies=("embed_tokens", "shared_head.head"),
)

_EXPERT_KEYS = ExpertKeys("n_routed_experts", "moe_intermediate_size")
_DENSE_FIRST = replace(_EXPERT_KEYS, placed=lambda flags: {"first_k_dense_replace": flags.count(0)})
_SIGMOID_ROUTER = DeepSeekRouter(sigmoid=True)
_V3 = Dialect((LatentSizes(), _DENSE_FIRST, _SIGMOID_ROUTER), rope=Rope(in_pairs="rope_interleave"))
_QKV_BIAS = Switches({"attention_bias": "add_qkv_bias"})
_GLM = Dialect((_QKV_BIAS,), rope=Rope(partial=True, in_pairs=True), mcore_bridge_norms=True)

DEEPSEEK_V2 = Family(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    LatentAttention(),
    Either(_has_experts, _EXPERTS, Mlp(bias="mlp_bias")),
    defaults={"rms_norm_eps": 1e-6, "q_lora_rank": 1536, "n_shared_experts": 2},
    megatron=Dialect((LatentSizes(), _DENSE_FIRST, DeepSeekRouter(sigmoid=False)), rope=Rope(in_pairs=True)),
    torchtitan=True,
)
DEEPSEEK_V3 = DEEPSEEK_V2.like(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    mlp=Either(_has_experts, _BALANCED_EXPERTS, Mlp()),
    extras=(_MTP,),
    defaults={"n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8, "norm_topk_prob": True}
    | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "rope_interleave": True},
    megatron=_V3,
    torchtitan=True,
    vllm=VllmClass(
        (
            Pack(("q_down", "kv_down"), "self_attn.fused_qkv_a_proj"),
            Pack("q_down_norm", "self_attn.mla_attn.q_a_layernorm"),
            Pack("q_up", "self_attn.mla_attn.q_b_proj"),
            Pack("q", "self_attn.mla_attn.q_proj"),
            Pack("o", "self_attn.mla_attn.o_proj"),
            INNER_ROUTER,
            Pack("router_balance", "mlp.experts.gate.e_score_correction_bias"),
        ),
        tied=False,
        attention="self_attn.mla_attn.mla_attn",
        needed_keys={"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ),
)
DEEPSEEK_V32 = DEEPSEEK_V3.like(
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    attention=LatentAttention(indexer=True),
    defaults={"index_topk": 2048},
    megatron=_V3.plus(
        Same({f"index_{key}": f"dsa_indexer_{key}" for key in ("n_heads", "head_dim", "topk")}),
        Fixed({"experimental_attention_variant": "dsa", "dsa_indexer_k_norm_epsilon": 1e-6}),
    ),
)
KIMI_K2 = DEEPSEEK_V3.like("kimi_k2", megatron=_V3, torchtitan=True)
GLM4_MOE_LITE = DEEPSEEK_V3.like(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    defaults={"rms_norm_eps": 1e-5, "q_lora_rank": 768, "first_k_dense_replace": 1, "num_experts_per_tok": 4}
    | {"routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1},
    megatron=_V3,
)
GLM4_MOE = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    GroupedAttention(qkv_bias="attention_bias", qk_norm="use_qk_norm"),
    DEEPSEEK_V3.mlp,
    extras=(_MTP,),
    defaults={"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "n_shared_experts": 1, "first_k_dense_replace": 1}
    | {"num_experts_per_tok": 8, "norm_topk_prob": True},
    megatron=Dialect(
        (_QKV_BIAS, Switches({"use_qk_norm": "qk_layernorm"}), _DENSE_FIRST, _SIGMOID_ROUTER), rope=PARTIAL_ROPE
    ),
    vllm=VllmClass((Pack("router_balance", f"{ROUTED}.e_score_correction_bias"),), biased=QKV, tied=False),
)
GLM = Family(
    "glm",
    "GlmForCausalLM",
    GroupedAttention(qkv_bias="attention_bias"),
    Mlp(),
    packs=(FUSED_MLP,),
    defaults={"attention_bias": True, "head_dim": 128, "rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5},
    megatron=_GLM,
)
GLM4 = GLM.like(
    "glm4",
    "Glm4ForCausalLM",
    norms=Norms(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
    megatron=_GLM.plus(OUTPUT_NORMS),
)
SOLAR_OPEN = GLM4_MOE.like(
    "solar_open",
    "SolarOpenForCausalLM",
    attention=GroupedAttention(qkv_bias="attention_bias"),
    mlp=_BALANCED_EXPERTS,
    extras=(),
    defaults={"head_dim": 128, "rope_theta": 1e6, "partial_rotary_factor": 1.0},
    megatron=Dialect((_QKV_BIAS, _EXPERT_KEYS, _SIGMOID_ROUTER), rope=PARTIAL_ROPE),
)
